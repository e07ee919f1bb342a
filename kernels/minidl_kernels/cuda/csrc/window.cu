// A window over images. `geometry` in structs.py gives the same fields in the same order.
struct Geometry {
    Divisor height, width, channels, out_height, out_width;
    Divisor size_y, size_x, stride_y, stride_x, dilation_y, dilation_x;
    Index top, left;
};

struct Coord {
    Index image, y, x, channel;
};

// Where element i of an array (images, height, width, channels) lies.
DEVICE Coord unravel(Index i, Divisor height, Divisor width, Divisor channels) {
    Index pixel = i / channels, row = pixel / width;
    return {row / height, row % height, pixel % width, i % channels};
}

// The element under one tap of an output's window, or -1 in the padding.
DEVICE Index input_offset(const Geometry& g, Coord out, Index tap) {
    Index y = out.y * g.stride_y - g.top + tap / g.size_x * g.dilation_y;
    Index x = out.x * g.stride_x - g.left + tap % g.size_x * g.dilation_x;
    if (y < 0 || y >= g.height || x < 0 || x >= g.width) return -1;
    return ((out.image * g.height + y) * g.width + x) * g.channels + out.channel;
}

// Along one axis, the first position of the window that reaches as far as `padded`.
DEVICE Index first_window(Index padded, Index size, Divisor stride, Index dilation) {
    Index beyond = padded - (size - 1) * dilation;
    return beyond <= 0 ? 0 : (beyond + stride - 1) / stride;
}

// The reverse of `input_offset`: call visit(position, tap) for each window that covers an input.
template <class Visit>
DEVICE void for_each_window(const Geometry& g, Coord in, Visit visit) {
    Index y = in.y + g.top, x = in.x + g.left;
    Index first_y = first_window(y, g.size_y, g.stride_y, g.dilation_y);
    Index first_x = first_window(x, g.size_x, g.stride_x, g.dilation_x);
    for (Index out_y = first_y; out_y < g.out_height && out_y * g.stride_y <= y; out_y++) {
        Index window_y = y - out_y * g.stride_y;
        if (window_y % g.dilation_y) continue;
        for (Index out_x = first_x; out_x < g.out_width && out_x * g.stride_x <= x; out_x++) {
            Index window_x = x - out_x * g.stride_x;
            if (window_x % g.dilation_x) continue;
            Index position = (in.image * g.out_height + out_y) * g.out_width + out_x;
            visit(position, window_y / g.dilation_y * g.size_x + window_x / g.dilation_x);
        }
    }
}
