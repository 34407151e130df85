/* What needs no vectors: a letterbox's bars, and the geometry of a depth picture. */
#include <string.h>

#include "kernel.h"

void clear_bars(const Target *target, size_t channels) {
    if (target->height == target->frame_height && target->width == target->frame_width) return;
    size_t values = channels * (size_t)target->frame_height * (size_t)target->frame_width;
    memset(target->data, 0, values * (target->is_float ? sizeof(float) : 1));
}

/* The sample under the middle of output `n` of `count`. A depth picture is cropped at whole pixels. */
static int64_t nearest(const Program *program, int axis, int64_t n, int64_t count) {
    return (int64_t)program->begin[axis] + (2 * n + 1) * (int64_t)program->length[axis] / (2 * count);
}

/* A blend of near and far would be a surface that does not exist. Outside the picture is 0: no reading. */
void render_depth(const Plane *values, const Program *program, const Target *target) {
    bool is_warped = false;
    for (int n = 0; n < MAX_OPS; n++) is_warped |= program->kinds[n] == OP_WARP;
    Warp warp = is_warped ? warp_of(program, target->height, target->width) : (Warp){0, 0, 1 << WARP_BITS, 0};
    for (int64_t y = 0; y < target->height; y++) {
        uint8_t *out = target->data + 4 * ((target->top + y) * target->frame_width + target->left);
        int64_t last_row = -1;
        const uint8_t *source = NULL;
        for (int64_t x = 0; x < target->width; x++, out += 4) {
            int64_t row = (warp.y0 + x * warp.sine + y * warp.cosine) >> WARP_BITS;
            int64_t column = (warp.x0 + x * warp.cosine - y * warp.sine) >> WARP_BITS;
            if (row < 0 || row >= target->height || column < 0 || column >= target->width) {
                memset(out, 0, 4);
                continue;
            }
            if (row != last_row) source = values->data + nearest(program, 0, last_row = row, target->height) * values->stride;
            memcpy(out, source + 4 * nearest(program, 1, column, target->width), 4);
        }
    }
}
