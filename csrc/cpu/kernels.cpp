// Compiled once for each instruction set, with AGRON_ISA as its namespace.
//
// Nothing here may instantiate a template or inline function from outside that namespace, the standard library's
// included: the linker keeps one copy of those, and it might be the one with AVX-512 in it.
#include "kernels.h"

#include "list_kernels.h"
#include "pair_kernels.h"
#include "row_kernels.h"
#include "step_kernel.h"

namespace agron::cpu::AGRON_ISA {

extern const Kernels table = {
    power_sum,       scale_noise,  blend,    KernelsOf<Rules>::rules, softmax_sums, softmax_grad, soft_target_sums,
    divergence_sums, mixture_sums, pair_grad};

}  // namespace agron::cpu::AGRON_ISA
