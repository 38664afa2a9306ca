// Chooses among the builds of the kernels at run time.
#pragma once

#include <string>
#include <vector>

namespace agron::cpu {

// Those that this processor can run, slowest first.
std::vector<std::string> instruction_sets();

std::string instruction_set();
void use_instruction_set(const std::string& name);

// Uses the one that AGRON_ISA names, or else the fastest.
void choose_instruction_set();

}  // namespace agron::cpu
