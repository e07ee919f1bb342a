// Enough of CUDA for g++ to compile the kernels. It includes nothing, which keeps it fast.

#define __global__
#define __device__

struct Dimensions {
    unsigned x;
};
extern Dimensions blockIdx, blockDim, threadIdx;

#define MATH(name)                                                \
    inline float name(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
namespace device {
MATH(fabs) MATH(sqrt) MATH(exp) MATH(log) MATH(tanh)
}
using namespace device;

inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

#define UNCHECKED __attribute__((no_sanitize("kernel-address")))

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
