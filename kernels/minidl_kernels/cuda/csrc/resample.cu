// Each thread makes one pack of y. The two sparse matrices are in compressed rows: see sparse.py.
KERNEL resample(Index count, Real* y, const Real* x, Index height, Index width, Index channels,
                Index out_height, Index out_width,
                const long long* row_starts, const long long* rows, const Real* row_weights,
                const long long* column_starts, const long long* columns,
                const Real* column_weights) {
    Index n = global_thread_id() * WIDTH;
    if (n >= count) return;
    Index pixel = n / channels, j = pixel % out_width, i = pixel / out_width % out_height;
    x += pixel / out_width / out_height * height * width * channels + n % channels;
    Pack<> sum = {};
    for (long long a = row_starts[i]; a < row_starts[i + 1]; a++) {
        for (long long b = column_starts[j]; b < column_starts[j + 1]; b++) {
            Pack<> value = load(x + (rows[a] * width + columns[b]) * channels);
            Real weight = row_weights[a] * column_weights[b];
            UNROLL for (int k = 0; k < WIDTH; k++) sum[k] += weight * value[k];
        }
    }
    store(y + n, sum);
}
