// A window over images. `geometry` in structs.py gives the same fields in the same order.
struct Geometry {
    Divisor height, width, channels, out_height, out_width;
    Divisor size_y, size_x, stride_y, stride_x, dilation_y, dilation_x;
    Index top, left;
};

struct Place {
    Index image, y, x, channel;
};

// Where element i of an array (images, height, width, channels) lies.
DEVICE Place locate(Index i, Divisor height, Divisor width, Divisor channels) {
    Index pixel = i / channels, row = pixel / width;
    return {row / height, row % height, pixel % width, i % channels};
}

// The element under one tap of the window at an output's place, or -1 in the padding.
DEVICE Index under(const Geometry& g, Place out, Index tap) {
    Index y = out.y * g.stride_y - g.top + tap / g.size_x * g.dilation_y;
    Index x = out.x * g.stride_x - g.left + tap % g.size_x * g.dilation_x;
    if (y < 0 || y >= g.height || x < 0 || x >= g.width) return -1;
    return ((out.image * g.height + y) * g.width + x) * g.channels + out.channel;
}

// Along one axis, the first position of the window that reaches as far as `padded`.
DEVICE Index first_reaching(Index padded, Index size, Divisor stride, Index dilation) {
    Index beyond = padded - (size - 1) * dilation;
    return beyond <= 0 ? 0 : (beyond + stride - 1) / stride;
}

// The reverse of `under`: call visit(position, tap) for each window that reads an input's place.
template <class Visit>
DEVICE void for_each_reader(const Geometry& g, Place in, Visit visit) {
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
