find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# With nanobind's runtime in a package of its own, one module serves every Python from 3.10 on.
set(runtime NB_STATIC)
if(SKBUILD_SABI_VERSION)
  set(runtime BACKEND_MODULE nanobind_backend)
endif()
nanobind_add_module(_native ${runtime} NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
                    binding/checkpoints.cc binding/convert.cc binding/fingerprint.cc
                    binding/group.cc binding/loaders.cc binding/model.cc binding/module.cc
                    binding/server_side.cc binding/sglang_session.cc binding/stores.cc
                    binding/tensor_reader.cc binding/trainer_side.cc)
target_link_libraries(_native PRIVATE weightsync_trainer_side weightsync_server_side
                                      weightsync_vendor)
weightsync_unite(_native)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION weightsync)
