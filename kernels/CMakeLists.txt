weightsync_library(kernels delta.cc digest.cc dtype.cc cpu/changes.cc cpu/fp8.cc cpu/kernels.cc
                   cpu/kept_threads.cc
                   cpu/norms.cc cpu/parallel.cc cpu/portable.cc cpu/simd.cc
                   cpu/unpacking.cc cuda/batch.cc)
target_link_libraries(weightsync_kernels PUBLIC Threads::Threads PRIVATE hwy::hwy)
# Only the FMAs that the source spells out may be fused.
target_compile_options(weightsync_kernels PRIVATE -O3 -ffp-contract=off)

if(WEIGHTSYNC_HAS_CUDA)
  weightsync_library(cuda_kernels cuda/launch.cu)
  target_link_libraries(weightsync_cuda_kernels PUBLIC CUDA::cudart_static)
  # The scalar arithmetic is constexpr, which makes it device code too.
  target_compile_options(weightsync_cuda_kernels PRIVATE --expt-relaxed-constexpr --fmad=false
                                                         --threads=0)
  set(WEIGHTSYNC_CUDA_TUNING "" CACHE STRING "Macros of cuda/tuning.h, as in WEIGHTSYNC_MERGED_ROWS=8")
  separate_arguments(tuning UNIX_COMMAND "${WEIGHTSYNC_CUDA_TUNING}")
  target_compile_definitions(weightsync_cuda_kernels PRIVATE ${tuning})
endif()
