"""CPU kernels for small matrices. `with_kernel` ties each to the definition in torch that has its name."""
