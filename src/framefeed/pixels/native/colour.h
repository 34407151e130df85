/* Operations on one row of levels, 0 to 255. Each follows torchvision's definition, and rounds to the nearest. */

typedef struct {
    int16_t *restrict red, *restrict green, *restrict blue;
    int width;
} Row;

typedef struct {
    Vector red, green, blue;
} Rgb;

INLINE Vector between(Vector value, Vector top) { return smaller(larger(value, all(0)), top); }
INLINE Vector level(Vector value) { return between(value, all(255)); }
INLINE Vector distance(Vector a, Vector b) { return larger(a - b, b - a); }
INLINE Rgb load_rgb(Row row, int x) { return (Rgb){load(row.red + x), load(row.green + x), load(row.blue + x)}; }

INLINE void store_rgb(Row row, int x, Rgb value) {
    store(row.red + x, value.red);
    store(row.green + x, value.green);
    store(row.blue + x, value.blue);
}

/* Note [The same levels as FFmpeg]
 * On x86, libswscale converts 4:2:0 with products that are each rounded down to a whole level. Rounding in the
 * same places gives its very bytes. convert.py tries that before anything rests on it.
 */
INLINE Rgb chroma_part(Vector u, Vector v, Matrix matrix) {
    u -= 1024, v -= 1024;
    return (Rgb){high_product(v, all(matrix.red_v)),
                 high_product(u, all(matrix.green_u)) + high_product(v, all(matrix.green_v)),
                 high_product(u, all(matrix.blue_u))};
}

INLINE Rgb with_luma(Rgb chroma, Vector y, Matrix matrix) {
    Vector luma = high_product(y - matrix.black, all(matrix.luma));
    return (Rgb){level(luma + chroma.red), level(luma + chroma.green), level(luma + chroma.blue)};
}

INLINE Vector grey(Rgb value) {
    return (Vector)(((Unsigned)value.red * 77 + (Unsigned)value.green * 150 + (Unsigned)value.blue * 29 + 128) >> 8);
}

/* `value`, at the op's amount times its distance from `base`. */
INLINE Vector blend(Vector value, Vector base, Op op) {
    Vector away = value - base;
    return level(base + away * op.whole + rounded_product(away, all(op.fraction)));
}

INLINE Rgb blend_rgb(Rgb value, Vector base, Op op) {
    return (Rgb){blend(value.red, base, op), blend(value.green, base, op), blend(value.blue, base, op)};
}

/* Brightness blends with black, and contrast with the picture's mean. */
static void blend_row(Row row, int16_t base, Op op) {
    for (int x = 0; x < row.width; x += LANES) store_rgb(row, x, blend_rgb(load_rgb(row, x), all(base), op));
}

static void saturate_row(Row row, Op op) {
    for (int x = 0; x < row.width; x += LANES) {
        Rgb value = load_rgb(row, x);
        store_rgb(row, x, blend_rgb(value, grey(value), op));
    }
}

/* A turn of hue keeps the largest and the smallest channel. Colours that share those lie on a hexagon, whose side
 * is their difference. Measuring the way round it in levels, not in degrees, needs no division.
 */
static void turn_hue_row(Row row, Op op) {
    for (int x = 0; x < row.width; x += LANES) {
        Rgb c = load_rgb(row, x);
        Vector most = larger(larger(c.red, c.green), c.blue), least = smaller(smaller(c.red, c.green), c.blue);
        Vector side = most - least, two = side + side, four = two + two, six = four + two;
        Vector way = choose(most == c.green, two + c.blue - c.red, four + c.red - c.green);
        way = choose(most == c.red, c.green - c.blue, way) + rounded_product(four + four, all(op.fraction));
        way += six & (way >> 15);
        way -= six & ~((way - six) >> 15);
        store_rgb(row, x,
                  (Rgb){least + between(distance(way, two + side) - side, side),
                        least + between(two - distance(way, two), side), least + between(two - distance(way, four), side)});
    }
}

static uint64_t sum_of_greys(Row row) {
    store_rgb(row, row.width, (Rgb){all(0), all(0), all(0)});
    uint32_t total = 0;
    for (int x = 0; x < row.width;) {
        Unsigned sums = {0};
        for (int n = 0; n < 256 && x < row.width; n++, x += LANES) sums += (Unsigned)grey(load_rgb(row, x));
        for (int lane = 0; lane < LANES; lane++) total += sums[lane];
    }
    return total;
}
