// Put in front of every other file, after the definitions of Real (float or double) and Index
// (int, or long long for large arrays).
//
// Every kernel takes the number of threads that have work, and each of them writes only its own
// elements. There are no atomics, so sums are always taken in the same order.

#define KERNEL extern "C" __global__ void
#define INF ((Real)__int_as_float(0x7f800000))
#define NOT_A_NUMBER ((Real)__int_as_float(0x7fc00000))

__device__ inline Index thread_number() { return (Index)blockIdx.x * blockDim.x + threadIdx.x; }

// A window over images. `Geometry` in launch.py has the same fields in the same order.
struct Geometry {
    Index height, width, channels, out_height, out_width;
    Index size_y, size_x, stride_y, stride_x, dilation_y, dilation_x, top, left;
};

struct Place {
    Index image, y, x, channel;
};

// Where element i of an array (images, height, width, channels) lies.
__device__ inline Place locate(Index i, Index height, Index width, Index channels) {
    Index pixel = i / channels, row = pixel / width;
    return {row / height, row % height, pixel % width, i % channels};
}

// The element under one tap of the window at an output's place, or -1 in the padding.
__device__ inline Index under(const Geometry& g, Place out, Index tap) {
    Index y = out.y * g.stride_y - g.top + tap / g.size_x * g.dilation_y;
    Index x = out.x * g.stride_x - g.left + tap % g.size_x * g.dilation_x;
    if (y < 0 || y >= g.height || x < 0 || x >= g.width) return -1;
    return ((out.image * g.height + y) * g.width + x) * g.channels + out.channel;
}

// Along one axis, the first position of the window that reaches as far as `padded`.
__device__ inline Index first_reaching(Index padded, Index size, Index stride, Index dilation) {
    Index beyond = padded - (size - 1) * dilation;
    return beyond <= 0 ? 0 : (beyond + stride - 1) / stride;
}

// The reverse of `under`: call visit(position, tap) for each window that reads an input's place.
template <class Visit>
__device__ inline void for_each_reader(const Geometry& g, Place in, Visit visit) {
    Index y = in.y + g.top, x = in.x + g.left;
    Index first_y = first_reaching(y, g.size_y, g.stride_y, g.dilation_y);
    Index first_x = first_reaching(x, g.size_x, g.stride_x, g.dilation_x);
    for (Index out_y = first_y; out_y < g.out_height && out_y * g.stride_y <= y; out_y++) {
        Index down = y - out_y * g.stride_y;
        if (down % g.dilation_y) continue;
        for (Index out_x = first_x; out_x < g.out_width && out_x * g.stride_x <= x; out_x++) {
            Index across = x - out_x * g.stride_x;
            if (across % g.dilation_x) continue;
            Index position = (in.image * g.out_height + out_y) * g.out_width + out_x;
            visit(position, down / g.dilation_y * g.size_x + across / g.dilation_x);
        }
    }
}
