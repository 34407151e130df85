/* Operations that make a row from several rows of an image. An image's row has its channels `pitch` apart. */

static void copy_channel(int16_t *restrict out, const uint8_t *from, int width) {
    for (int x = 0; x < width; x += LANES) store(out + x, load_bytes(from + x));
}

/* Blends with a blur whose weights are 1, and 5 in the middle. As in torchvision, the border stays as it is. */
static void sharpen_channel(int16_t *restrict out, int16_t *restrict sums, const uint8_t *from, ptrdiff_t stride, int width,
                            Op op) {
    for (int x = 0; x < width; x += LANES)
        store(sums + x, load_bytes(from + x - stride) + load_bytes(from + x) + load_bytes(from + x + stride));
    for (int x = 1; x < width; x += LANES) {
        Vector value = load_bytes(from + x), sum = load(sums + x - 1) + load(sums + x) + load(sums + x + 1) + value * 4;
        store(out + x, blend(value, rounded_product(sum, all(32768 / 13 + 1)), op));
    }
    out[0] = from[0];
    out[width - 1] = from[width - 1];
}

/* For how many steps a coordinate stays within its pixel: never too many, and seldom too few. */
typedef struct {
    uint64_t flip, inverse;
} Drift;

INLINE Drift drift_of(int64_t step) {
    uint64_t size = (uint64_t)(step < 0 ? -step : step);
    return (Drift){step < 0 ? 0 : ~(uint64_t)0, ((uint64_t)1 << 39) / (size ? size : 1)};
}

INLINE int64_t steps_within(int64_t position, Drift drift) {
    return 1 + (int64_t)((((uint64_t)position ^ drift.flip) & ((1 << WARP_BITS) - 1)) * drift.inverse >> 39);
}

INLINE int64_t fewer(int64_t a, int64_t b) { return a < b ? a : b; }

/* The nearest sample, or black. At small angles those lie in runs, and each run is one vector's copy. */
static void warp_row(Row row, const uint8_t *image, ptrdiff_t pitch, int height, Warp warp, int y) {
    const Drift down = drift_of(warp.sine), across = drift_of(warp.cosine - (1 << WARP_BITS));
    int64_t at_y = warp.y0 + y * warp.cosine, at_x = warp.x0 - y * warp.sine;
    for (int x = 0; x < row.width;) {
        int64_t from_y = at_y >> WARP_BITS, from_x = at_x >> WARP_BITS;
        int64_t run = fewer(fewer(steps_within(at_y, down), steps_within(at_x, across)), LANES);
        if (from_y >= 0 && from_y < height && from_x >= 0 && from_x < row.width) {
            const uint8_t *from = image + 3 * pitch * from_y + from_x;
            store_rgb(row, x, (Rgb){load_bytes(from), load_bytes(from + pitch), load_bytes(from + 2 * pitch)});
            run = fewer(run, row.width - from_x);
        } else {
            store_rgb(row, x, (Rgb){all(0), all(0), all(0)});
            run = from_x < 0 ? fewer(run, -from_x) : run;
        }
        x += (int)run, at_y += run * warp.sine, at_x += run * warp.cosine;
    }
}
