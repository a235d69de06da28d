"""JIT compilation, SIMD, optimisation, quadrature and linear algebra, with no model in them."""
