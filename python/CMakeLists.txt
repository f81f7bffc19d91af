find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(_native NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
                    binding/checkpoints.cc binding/convert.cc binding/loaders.cc binding/module.cc
                    binding/server_side.cc binding/trainer_side.cc)
target_link_libraries(_native PRIVATE weightsync_trainer_side weightsync_server_side
                                      weightsync_vendor)
weightsync_unite(_native)
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native LIBRARY DESTINATION weightsync)
