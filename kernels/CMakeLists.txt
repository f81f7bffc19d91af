weightsync_library(kernels digest.cc dtype.cc cpu/kernels.cc cpu/parallel.cc cpu/portable.cc cpu/simd.cc)
target_link_libraries(weightsync_kernels PUBLIC Threads::Threads PRIVATE hwy::hwy)
# Only the FMAs that the source spells out may be fused.
target_compile_options(weightsync_kernels PRIVATE -O3 -ffp-contract=off)
