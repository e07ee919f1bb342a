typedef unsigned long long Bits;

// The mask is that of `noise.is_kept`, so one seed drops the same elements on every device.
KERNEL dropout(Index count, Real* y, const Real* x, Real scale, const Bits* key,
               Bits threshold) {
    Index i = global_thread_id();
    if (i >= count) return;
    Bits bits = *key + (Bits)i * 0x9E3779B97F4A7C15ull;
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9ull;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBull;
    y[i] = x[i] * ((bits >> 32) >= threshold ? scale : 0);  // a product, so that NaN stays
}
