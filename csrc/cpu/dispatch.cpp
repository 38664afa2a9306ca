#include "dispatch.h"

#include <atomic>
#include <cstdlib>
#include <stdexcept>

#include "kernels.h"

namespace agron::cpu {

// clang-format off
namespace baseline { extern const Kernels table; }
namespace avx2 { extern const Kernels table; }
namespace avx512 { extern const Kernels table; }
// clang-format on

namespace {

struct Build {
  const char* name;
  const Kernels* table;
};

const std::vector<Build>& usable() {
  static const std::vector<Build> builds = [] {
    std::vector<Build> found{{"baseline", &baseline::table}};
#ifdef __x86_64__
    // Every processor with these two has F16C, for which older compilers have no test.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", &avx2::table});
    if (__builtin_cpu_supports("avx512f")) found.push_back({"avx512", &avx512::table});
#endif
    return found;
  }();
  return builds;
}

std::atomic<const Build*> current;

}  // namespace

const Kernels& kernels() { return *current.load()->table; }

std::string instruction_set() { return current.load()->name; }

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Build& build : usable()) names.push_back(build.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  std::string known;
  for (const Build& build : usable()) {
    if (name == build.name) return current.store(&build);
    known += std::string(" ") + build.name;
  }
  throw std::invalid_argument("AGRON_ISA cannot be '" + name + "'; this processor runs:" + known);
}

void choose_instruction_set() {
  const char* name = std::getenv("AGRON_ISA");
  use_instruction_set(name && *name ? name : usable().back().name);
}

}  // namespace agron::cpu
