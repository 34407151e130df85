/* Resizing, a strip of LANES rows at a time.
 *
 * Going down is a weighted sum of whole rows. For going across, the strip is transposed, so that a vector holds
 * one column and the same kind of sum does it. That suits any scale, and needs no gather.
 */

/* A row's last vector may run on into the next row, but never past the plane's end. */
INLINE Vector load_within(const uint8_t *from, const Plane *plane) {
    if (__builtin_expect(plane->end - from >= LANES, 1)) return load_bytes(from);
    uint8_t rest[LANES] = {0};
    memcpy(rest, from, (size_t)(plane->end - from));
    return load_bytes(rest);
}

INLINE void transpose_groups(Vector v[8]) {
    _Pragma("GCC unroll 3") for (int round = 0; round < 3; round++) {
        Vector zipped[8];
        _Pragma("GCC unroll 4") for (int n = 0; n < 4; n++) {
            zipped[2 * n] = zip_low(v[n], v[n + 4]);
            zipped[2 * n + 1] = zip_high(v[n], v[n + 4]);
        }
        _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) v[n] = zipped[n];
    }
}

/* Gives 256ths of a level. */
INLINE void sum_down(int taps, int16_t *restrict out, const Plane *plane, const uint8_t *from, const uint32_t *weights,
                     int count) {
    ptrdiff_t stride = plane->stride, room = plane->end - (from + (taps - 1) * stride);
    int x = 0, safe = (int)(room - LANES < count - 1 ? room - LANES : count - 1);
    for (; x <= safe; x += LANES) {
        Unsigned sum = {0};
        for (int tap = 0; tap < taps; tap++) sum += (Unsigned)load_bytes(from + tap * stride + x) * all_pairs(weights[tap]);
        store(out + x, (Vector)sum);
    }
    if (x < count) {
        Unsigned sum = {0};
        for (int tap = 0; tap < taps; tap++)
            sum += (Unsigned)load_within(from + tap * stride + x, plane) * all_pairs(weights[tap]);
        store(out + x, (Vector)sum);
    }
}

/* Over so many taps, products that are each rounded down would lose whole levels. This carries what they drop. */
enum { MANY_TAPS = 64 };

static Unsigned long_sum(int taps, const int16_t *from, const uint32_t *weights) {
    Unsigned sum = {0}, dropped = {0};
    for (ptrdiff_t tap = 0; tap < taps; tap++) {
        Unsigned value = (Unsigned)load(from + tap * LANES), weight = all_pairs(weights[tap]), low = value * weight;
        dropped += low;
        sum += unsigned_high_product(value, weight) - (Unsigned)(dropped < low);
    }
    return sum;
}

/* Gives 128ths of a level. */
INLINE void sum_across(int taps, int16_t *restrict out, ptrdiff_t pitch, const int16_t *columns, const Filter *filter,
                       int count) {
    const Unsigned lost = (Unsigned)all((int16_t)(taps / 2)); /* Each product is rounded down. */
    const int32_t *firsts = filter->first, low = filter->low;
    const uint32_t *weights = filter->weights;
    for (int x = 0; x < count; x += 8) {
        Vector sums[8];
        _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) {
            const int16_t *from = columns + (ptrdiff_t)(firsts[x + n] - low) * LANES;
            Unsigned sum = lost;
            for (int tap = 0; tap < taps && taps < MANY_TAPS; tap++)
                sum += unsigned_high_product((Unsigned)load(from + tap * LANES), all_pairs(weights[tap]));
            sums[n] = (Vector)(taps < MANY_TAPS ? sum : long_sum(taps, from, weights));
            weights += taps;
        }
        transpose_groups(sums);
        _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) store_groups(out + n * pitch + x, 8 * pitch, sums[n]);
    }
}

/* With the usual numbers of taps known to the compiler, their loops go, and weights stay in registers. */
#define WITH_TAPS(function, taps, ...)                \
    switch (taps) {                                   \
        case 2: function(2, __VA_ARGS__); break;      \
        case 3: function(3, __VA_ARGS__); break;      \
        case 4: function(4, __VA_ARGS__); break;      \
        case 5: function(5, __VA_ARGS__); break;      \
        case 6: function(6, __VA_ARGS__); break;      \
        default: function(taps, __VA_ARGS__); break;  \
    }

/* Rows from `top` of a plane resized to `height` by `width`, `work->pitch` apart. */
static void resize_strip(int16_t *out, const Work *work, const Resize *resize, const Plane *plane, int top, int height,
                         int width) {
    const Filter *down = &resize->down, *across = &resize->across;
    const int span = across->high - across->low;
    const ptrdiff_t tall_pitch = work->tall_pitch;
    int16_t *tall = work->tall, *columns = work->columns;
    for (ptrdiff_t y = top; y < top + LANES && y < height; y++) {
        const uint8_t *from = plane->data + down->first[y] * plane->stride + across->low;
        WITH_TAPS(sum_down, down->taps, tall + (y - top) * tall_pitch, plane, from, down->weights + y * down->taps, span)
    }
    for (ptrdiff_t x = 0; x < span; x += 8) {
        Vector v[8];
        _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) v[n] = load_groups(tall + n * tall_pitch + x, 8 * tall_pitch);
        transpose_groups(v);
        _Pragma("GCC unroll 8") for (int n = 0; n < 8; n++) store(columns + (x + n) * LANES, v[n]);
    }
    WITH_TAPS(sum_across, across->taps, out, work->pitch, columns, across, width)
}

/* From 128ths of a level to `parts` of one. */
INLINE Vector in_parts(Vector fine, int16_t parts) { return rounded_product(fine, all((int16_t)(parts << 8))); }
