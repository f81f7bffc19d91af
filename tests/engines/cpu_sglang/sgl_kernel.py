"""A stand-in for SGLang's compiled kernels, which it imports but does not call on a plain CPU."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*arguments, **options):
        raise NotImplementedError(f"sgl_kernel.{name} is compiled, and is not installed")

    return missing
