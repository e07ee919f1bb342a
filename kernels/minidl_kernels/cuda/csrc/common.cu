// Put in front of every other file, after the definitions of Real (float or double), Index (int,
// or long long for large arrays), Offset (the same, unsigned) and WIDTH (a pack's: 1 or 4).
//
// Each thread writes only its own elements. There are no atomics, so sums are always taken in the
// same order.

#define KERNEL extern "C" __global__ void
#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INF ((Real)__int_as_float(0x7f800000))
#define NOT_A_NUMBER ((Real)__int_as_float(0x7fc00000))

extern __shared__ __align__(16) char shared_memory[];

DEVICE Index global_thread_id() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// Neighbouring values for one vectorised load or store, like float4. Full bandwidth needs those.
template <class T = Real, int N = WIDTH>
struct alignas(N != 2 && N != 4 ? alignof(T) : sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
    T values[N];
    DEVICE T& operator[](int k) { return values[k]; }

    template <class Other>
    DEVICE void operator+=(Pack<Other, N> other) {
        UNROLL for (int k = 0; k < N; k++) values[k] += other[k];
    }
};

template <int N = WIDTH, class T>
DEVICE Pack<T, N> load(const T* from) {
    return *(const Pack<T, N>*)from;
}

template <int N, class T>
DEVICE void store(T* to, Pack<T, N> pack) {
    *(Pack<T, N>*)to = pack;
}

DEVICE Pack<> splat(Real value) {
    Pack<> pack;
    UNROLL for (int k = 0; k < WIDTH; k++) pack[k] = value;
    return pack;
}

// A GPU has no instruction for integer division. The host works out a reciprocal to multiply by.
struct Divisor {
    Index value, multiplier, shift;
    DEVICE operator Index() const { return value; }
};

// For n >= 0.
DEVICE Index operator/(Index n, const Divisor& d) {
    if (sizeof(Index) > 4) return n / d.value;
    return (__umulhi(n, d.multiplier) + n) >> d.shift;
}

DEVICE Index operator%(Index n, const Divisor& d) { return n - n / d * d.value; }
