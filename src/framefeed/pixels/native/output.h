/* Writing a row of levels to its place in a batch. Nothing is written past the row's end. */

/* A batch is far larger than the processor's caches, whose own prefetching stops at the end of each page. So the
 * rows to come are asked for between the stores. Asking for all of a row's channels at once gains nothing.
 */
INLINE void will_write(const void *from, ptrdiff_t bytes) { __builtin_prefetch((void *)((uintptr_t)from + (uintptr_t)bytes), 1); }

static void write_bytes(uint8_t *restrict to, const int16_t *from, int count) {
    int x = 0;
    for (; x <= count - LANES; x += LANES) will_write(to + x, 2 * count), store_bytes(to + x, load(from + x));
    if (x < count && x) return store_bytes(to + count - LANES, load(from + count - LANES));
    for (; x < count; x++) to[x] = (uint8_t)from[x];
}

/* A plain store first reads its line from memory. That is spared where a row is whole lines. */
static void stream_bytes(uint8_t *restrict to, const int16_t *from, int count) {
    if (((uintptr_t)to | (uintptr_t)count) % LINE_BYTES) return write_bytes(to, from, count);
    for (int x = 0; x < count; x += LINE_BYTES) stream_line(to + x, from + x);
}

/* The same bits as a division by 255, which is far slower. The first product is exact. */
INLINE float unit(int16_t value) { return value * (257.0f / 65536) + value * (float)(1 / 255.0 - 257.0 / 65536); }

static void write_floats(float *restrict to, const int16_t *from, int count) {
    for (int x = 0; x < count; x += 16) will_write(to + x, 4 * count);
    for (int x = 0; x < count; x++) to[x] = unit(from[x]);
}

/* Where a packed picture is wanted as it is. */
static void copy_rows(const Target *target, const Plane *from) {
    for (ptrdiff_t y = 0; y < target->height; y++)
        memcpy(target->data + 3 * ((target->top + y) * target->frame_width + target->left), from->data + y * from->stride,
               3 * (size_t)target->width);
}

static void write_row(const Target *target, Row row, int y) {
    const ptrdiff_t area = (ptrdiff_t)target->frame_height * target->frame_width;
    const ptrdiff_t at = (ptrdiff_t)(target->top + y) * target->frame_width + target->left;
    const int16_t *channels[3] = {row.red, row.green, row.blue};
    float *restrict floats = (void *)target->data;
    uint8_t *restrict bytes = target->data;
    if (!target->is_interleaved) {
        for (int c = 0; c < 3; c++) {
            if (target->is_float)
                write_floats(floats + c * area + at, channels[c], row.width);
            else
                (target->is_far ? stream_bytes : write_bytes)(bytes + c * area + at, channels[c], row.width);
        }
    } else if (target->is_float) {
        for (ptrdiff_t x = 0; x < row.width; x++)
            for (int c = 0; c < 3; c++) floats[3 * (at + x) + c] = unit(channels[c][x]);
    } else {
        for (ptrdiff_t x = 0; x < row.width; x++)
            for (int c = 0; c < 3; c++) bytes[3 * (at + x) + c] = (uint8_t)channels[c][x];
    }
}
