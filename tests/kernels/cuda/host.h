// Enough of CUDA for g++ to compile the kernels. It includes nothing, which keeps it fast.

#define __global__
#define __device__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct Dimensions {
    unsigned x;
};
extern Dimensions blockIdx, blockDim, threadIdx;

#define MATH(name)                                                \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
namespace device {
MATH(fabs) MATH(sqrt) MATH(exp) MATH(log) MATH(tanh) MATH(erfc)
}
using namespace device;

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }

// In place of ptx.cu. grid.cpp has the rest.
extern "C" {
void __syncthreads();
void queue_copy(void* to, const void* from, unsigned long size);
void wait_for_copies();
void multiply_in_warp(float* sums, const void* left, const void* right);
}

template <int N, class T>
void copy_async(T* to, const T* from, bool valid) {
    queue_copy(to, valid ? from : nullptr, N * sizeof(T));
}

struct Two {
    float first, second;
};

template <class Four>
void tensor_core(float& s0, float& s1, float& s2, float& s3, Four left, Two right) {
    float sums[] = {s0, s1, s2, s3};
    multiply_in_warp(sums, &left, &right);
    s0 = sums[0], s1 = sums[1], s2 = sums[2], s3 = sums[3];
}

#define UNCHECKED __attribute__((no_sanitize("kernel-address", "alignment")))

// The parameters of a kernel, as the compiler sees them.
template <class Kernel>
struct Signature;

template <class... Parameters>
struct Signature<void(Parameters...)> {
    static const char* text() { return __PRETTY_FUNCTION__; }

    // Like the driver, it is given the address of each argument and takes the types on trust.
    template <int... i>
    UNCHECKED static void call(void (*kernel)(Parameters...), void** arguments) {
        if constexpr (sizeof...(i) < sizeof...(Parameters))
            call<i..., sizeof...(i)>(kernel, arguments);
        else
            kernel(*(Parameters*)arguments[i]...);
    }
};

#define EXPORT(name)                                                                       \
    extern "C" const char* signature_of_##name() { return Signature<decltype(name)>::text(); } \
    extern "C" UNCHECKED void call_##name(void** arguments) {                              \
        Signature<decltype(name)>::call(name, arguments);                                  \
    }
