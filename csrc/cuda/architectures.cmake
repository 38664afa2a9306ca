# Chooses the architectures of the CUDA kernel: the common cards and those of this machine, as far as nvcc knows them.
function(agron_cuda_architectures nvcc result)
  set(wanted 75 80 86 89 90 100 120)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE cards ERROR_QUIET TIMEOUT 20)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" cards "${cards}")
  string(REPLACE "." "" cards "${cards}")
  list(APPEND wanted ${cards})
  list(REMOVE_DUPLICATES wanted)

  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known ERROR_QUIET)
  string(REGEX MATCHALL "sm_[0-9]+" known "${known}")
  set(chosen "")
  foreach(architecture IN LISTS wanted)
    if("sm_${architecture}" IN_LIST known)
      list(APPEND chosen ${architecture}-real)
    endif()
  endforeach()
  list(APPEND chosen 80-virtual)  # PTX, which the driver compiles for any other card from sm_80 on
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()
