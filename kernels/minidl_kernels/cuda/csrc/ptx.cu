// Instructions that only inline PTX can express. The tests' emulation brings its own.
#ifdef __CUDACC__

// Start copying N values to shared memory, or zeros if they are not `valid`. From sm_80 on they
// bypass the registers, and arrive while the thread computes.
template <int N>
DEVICE void copy_async(Real* to, const Real* from, bool valid) {
    if constexpr (__CUDA_ARCH__ >= 800 && sizeof(Real) * N <= 16) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                     :
                     : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from),
                       "n"(sizeof(Real) * N), "r"(valid ? (int)sizeof(Real) * N : 0));
    } else {
        store(to, valid ? load<N>(from) : Pack<Real, N>{});
    }
}

DEVICE void wait_for_copies() {
    if constexpr (__CUDA_ARCH__ >= 800) asm volatile("cp.async.wait_all;" ::: "memory");
}

// A warp adds a (16, 8) times an (8, 8) matrix to the sums. Lane 4g + q holds, of the left matrix,
// (g, q), (g + 8, q), (g, q + 4) and (g + 8, q + 4); of the right, (q, g) and (q + 4, g); and of
// the sums, columns 2q and 2q + 1 of rows g and g + 8.
DEVICE void tensor_core(float& s0, float& s1, float& s2, float& s3, Pack<float, 4> left,
                        Pack<float, 2> right) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(s0), "+f"(s1), "+f"(s2), "+f"(s3)
        : "r"(__float_as_uint(left[0])), "r"(__float_as_uint(left[1])),
          "r"(__float_as_uint(left[2])), "r"(__float_as_uint(left[3])),
          "r"(__float_as_uint(right[0])), "r"(__float_as_uint(right[1])));
}

#endif
