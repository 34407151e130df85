/* One frame, row by row. Each instruction set includes this after its vector operations.
 *
 * A row is made, goes through the colour operations while it is in the nearest cache, and is written to the batch.
 * Contrast, sharpness and the warp need the whole picture before them, so each begins a new pass over an image.
 */
#include "colour.h"
#include "neighbours.h"
#include "output.h"
#include "resize.h"

static void unpack_row(int16_t *restrict a, int16_t *restrict b, int16_t *restrict c, const uint8_t *restrict from, ptrdiff_t count) {
    for (ptrdiff_t x = 0; x < count; x++) a[x] = from[3 * x], b[x] = from[3 * x + 1], c[x] = from[3 * x + 2];
}

static void whole_row(Row row, const Picture *picture, ptrdiff_t y) {
    if (picture->is_packed) {
        const uint8_t *from = picture->planes[0].data + y * picture->planes[0].stride;
        return unpack_row(picture->is_bgr ? row.blue : row.red, row.green, picture->is_bgr ? row.red : row.blue, from, row.width);
    }
    const Plane planes[3] = {picture->planes[0], picture->planes[1], picture->planes[2]};
    const Matrix matrix = picture->matrix;
    const ptrdiff_t other_y = y >> picture->is_yuv;
    const uint8_t *a = planes[0].data + y * planes[0].stride, *b = planes[1].data + other_y * planes[1].stride,
                  *c = planes[2].data + other_y * planes[2].stride;
    if (!picture->is_yuv) {
        for (int x = 0; x < row.width; x += LANES)
            store_rgb(row, x, (Rgb){load_within(a + x, &planes[0]), load_within(b + x, &planes[1]), load_within(c + x, &planes[2])});
        return;
    }
    for (int x = 0; x < row.width; x += 2 * LANES) {
        Rgb part = chroma_part(load_within(b + x / 2, &planes[1]) << 3, load_within(c + x / 2, &planes[2]) << 3, matrix);
        Rgb low = {doubled_low(part.red), doubled_low(part.green), doubled_low(part.blue)};
        store_rgb(row, x, with_luma(low, load_within(a + x, &planes[0]) << 3, matrix));
        if (x + LANES >= row.width) break;
        Rgb high = {doubled_high(part.red), doubled_high(part.green), doubled_high(part.blue)};
        store_rgb(row, x + LANES, with_luma(high, load_within(a + x + LANES, &planes[0]) << 3, matrix));
    }
}

static void resized_row(Row row, const Work *work, const Picture *picture, int y, int height) {
    const ptrdiff_t strip = LANES * work->pitch;
    const Matrix matrix = picture->matrix;
    for (int c = 0; c < 3 && y % LANES == 0; c++)
        resize_strip(work->strips + c * strip, work, &work->resizes[c], &picture->planes[c], y, height, row.width);
    const int16_t *a = work->strips + y % LANES * work->pitch, *b = a + strip, *c = b + strip;
    if (picture->is_yuv) {
        for (int x = 0; x < row.width; x += LANES) {
            Rgb part = chroma_part(in_parts(load(b + x), 8), in_parts(load(c + x), 8), matrix);
            store_rgb(row, x, with_luma(part, in_parts(load(a + x), 8), matrix));
        }
    } else {
        for (int x = 0; x < row.width; x += LANES) {
            Rgb value = {in_parts(load(a + x), 1), in_parts(load(b + x), 1), in_parts(load(c + x), 1)};
            store_rgb(row, x, (Rgb){level(value.red), level(value.green), level(value.blue)});
        }
    }
}

/* The row that `op` makes of an image. */
static void image_row(Row row, const Work *work, const uint8_t *image, Op op, int16_t mean, int y, int height) {
    const ptrdiff_t pitch = work->pitch;
    if (op.kind == OP_WARP) return warp_row(row, image, pitch, height, work->warp, y);
    for (int c = 0; c < 3; c++) {
        const uint8_t *from = image + (3 * y + c) * pitch;
        if (op.kind == OP_SHARPNESS && y > 0 && y < height - 1)
            sharpen_channel(work->rows + c * pitch, work->rows + 3 * pitch, from, 3 * pitch, row.width, op);
        else
            copy_channel(work->rows + c * pitch, from, row.width);
    }
    if (op.kind == OP_CONTRAST) blend_row(row, mean, op);
}

INLINE bool begins_pass(Op op) { return op.kind == OP_CONTRAST || op.kind == OP_SHARPNESS || op.kind == OP_WARP; }

static void render(const Work *work, const Picture *picture, const Target *target) {
    if (picture->is_packed && !picture->is_bgr && target->is_interleaved && !target->is_float && !work->op_count)
        return copy_rows(target, picture->planes);
    const ptrdiff_t pitch = work->pitch;
    const Row row = {work->rows, work->rows + pitch, work->rows + 2 * pitch, target->width};
    const uint64_t area = (uint64_t)target->height * (uint64_t)target->width;
    int16_t mean = 0;
    for (int pass = 0, first = 0, stop = 0; stop <= work->op_count; pass++, first = ++stop) {
        while (stop < work->op_count && !begins_pass(work->ops[stop])) stop++;
        uint64_t greys = 0;
        for (int y = 0; y < target->height; y++) {
            if (pass)
                image_row(row, work, work->images[(pass - 1) % 2], work->ops[first - 1], mean, y, target->height);
            else if (work->is_resized)
                resized_row(row, work, picture, y, target->height);
            else
                whole_row(row, picture, y);
            for (const Op *op = work->ops + first; op < work->ops + stop; op++) {
                if (op->kind == OP_BRIGHTNESS) blend_row(row, 0, *op);
                if (op->kind == OP_SATURATION) saturate_row(row, *op);
                if (op->kind == OP_HUE) turn_hue_row(row, *op);
            }
            if (stop == work->op_count) {
                write_row(target, row, y);
                continue;
            }
            for (int c = 0; c < 3; c++)
                write_bytes(work->images[pass % 2] + (3 * y + c) * pitch, work->rows + c * pitch, row.width);
            if (work->ops[stop].kind == OP_CONTRAST) greys += sum_of_greys(row);
        }
        mean = (int16_t)((greys + area / 2) / area);
    }
    end_streams();
}

static void shrink(const Work *work, const Plane *from, const Plane *to) {
    for (int y = 0; y < to->height; y++) {
        if (y % LANES == 0) resize_strip(work->strips, work, work->resizes, from, y, to->height, to->width);
        int16_t *row = work->strips + y % LANES * work->pitch;
        for (int x = 0; x < to->width; x += LANES) store(row + x, level(in_parts(load(row + x), 1)));
        write_bytes(to->data + y * to->stride, row, to->width);
    }
}
