// Chooses among the builds of the kernels at run time.
#pragma once

#include <string>
#include <vector>

namespace agron::cpu {

// The instruction sets that this processor can run, slowest first.
std::vector<std::string> instruction_sets();

std::string instruction_set();
void use_instruction_set(const std::string& name);

// Uses the instruction set that AGRON_ISA names, or else the fastest.
void choose_instruction_set();

}  // namespace agron::cpu
