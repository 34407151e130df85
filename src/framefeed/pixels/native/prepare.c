/* From a program to the filters, fixed-point amounts and memory that one frame needs. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

/* A filter's weights add up to this. Going down, a weight times a level must fit 16 bits. */
enum { DOWN_UNIT = 1 << 8, ACROSS_UNIT = 1 << 15 };
enum { PART_ROWS, PART_STRIPS, PART_TALL, PART_COLUMNS, PART_TENT, PART_IMAGES, PART_FILTERS = PART_IMAGES + 2 };

static bool within(double value, double low, double high) { return value >= low && value <= high; }

bool program_is_sound(const Program *program, int height, int width) {
    const double sides[2] = {height, width}, slack = 1e-6;
    for (int axis = 0; axis < 2; axis++) {
        if (!within(program->length[axis], 1e-3, sides[axis] + slack) ||
            !within(program->begin[axis], 0, sides[axis] - program->length[axis] + slack) ||
            !within(program->reach[axis], 1, sides[axis] + 1) || !within(program->shift[axis], -MAX_SIDE, MAX_SIDE))
            return false;
    }
    for (int n = 0; n < MAX_OPS; n++) {
        double kind = program->kinds[n], amount = program->amounts[n];
        if (!within(kind, 0, OP_KINDS - 1) || kind != (int)kind) return false;
        if (!((int)kind == OP_HUE ? within(amount, -0.5, 0.5) : within(amount, 0, MAX_FACTOR))) return false;
    }
    return within(program->cosine, -1, 1) && within(program->sine, -1, 1);
}

static void *part(Scratch *scratch, int number, size_t size) {
    if (scratch->sizes[number] < size) {
        void **place = &scratch->parts[number];
        free(*place);
        if (posix_memalign(place, 64, size)) *place = NULL;
        scratch->sizes[number] = *place ? size : 0;
        if (*place) memset(*place, 0, size);
    }
    return scratch->parts[number];
}

void free_scratch(Scratch *scratch) {
    for (int number = 0; number < SCRATCH_PARTS; number++) free(scratch->parts[number]);
}

static int clamped(int value, int low, int high) { return value < low ? low : value > high ? high : value; }

/* One axis of a crop, to be resized to `count` samples. */
typedef struct {
    double begin, length, reach;
    int side, count, unit;
} Axis;

static bool allocate(Filter *filter, Scratch *scratch, int number, int count) {
    size_t outputs = (size_t)count + 8; /* The pass across takes eight at a time. */
    filter->first = part(scratch, PART_FILTERS + 2 * number, outputs * sizeof(int32_t));
    size_t size = outputs * (size_t)filter->taps * sizeof(uint32_t);
    filter->weights = part(scratch, PART_FILTERS + 2 * number + 1, size);
    if (!filter->first || !filter->weights) return false;
    memset(filter->weights, 0, size);
    for (size_t n = (size_t)count; n < outputs; n++) filter->first[n] = filter->low;
    return true;
}

/* The antialiased bilinear filter: a tent, cut off at the crop's edges. */
static bool make_filter(Filter *filter, Scratch *scratch, int number, Axis axis) {
    filter->low = clamped((int)(axis.begin + 1e-6), 0, axis.side - 1);
    filter->high = clamped((int)ceil(axis.begin + axis.length - 1e-6), filter->low + 1, axis.side);
    int taps = filter->taps = clamped((int)ceil(2 * axis.reach), 1, filter->high - filter->low);
    double *sums = part(scratch, PART_TENT, (size_t)taps * sizeof(double));
    if (!sums || !allocate(filter, scratch, number, axis.count)) return false;
    double step = axis.length / axis.count;
    for (int n = 0; n < axis.count; n++) {
        double centre = axis.begin + (n + 0.5) * step - 0.5, sum = 0;
        /* Moved to where truncation rounds down. */
        int first = (int)(centre - axis.reach + 2 * MAX_SIDE) - 2 * MAX_SIDE + 1;
        filter->first[n] = first = clamped(first, filter->low, filter->high - taps);
        for (int tap = 0; tap < taps; tap++) {
            double weight = axis.reach - fabs(first + tap - centre);
            sums[tap] = sum += weight > 0 ? weight : 0;
        }
        /* Rounding the running sum keeps the total exact, so a flat picture stays as it is. */
        double scale = axis.unit / sum;
        uint32_t *weights = filter->weights + (ptrdiff_t)n * taps, before = 0;
        for (int tap = 0; tap < taps; tap++) {
            uint32_t reached = (uint32_t)(sums[tap] * scale + 0.5);
            weights[tap] = (reached - before) * 0x10001u;
            before = reached;
        }
    }
    return true;
}

/* What `full` does to samples that each stand for two. FFmpeg repeats chroma in that way. */
static bool halve_filter(Filter *half, const Filter *full, Scratch *scratch, int number, int count) {
    half->low = full->low / 2;
    half->high = (full->high + 1) / 2;
    half->taps = clamped(full->taps / 2 + 1, 1, half->high - half->low);
    if (!allocate(half, scratch, number, count)) return false;
    for (ptrdiff_t n = 0; n < count; n++) {
        int first = half->first[n] = clamped(full->first[n] >> 1, half->low, half->high - half->taps);
        for (int tap = 0; tap < full->taps; tap++)
            half->weights[n * half->taps + ((full->first[n] + tap) >> 1) - first] += full->weights[n * full->taps + tap];
    }
    return true;
}

/* An odd number of cache lines, so that the rows of a strip do not evict each other. */
static ptrdiff_t pitch_for(int width) { return ((width / MAX_LANES + 2) | 1) * MAX_LANES; }

static bool prepare_resize(Work *work, Scratch *scratch, Axis down, Axis across) {
    Resize *resize = work->resizes;
    if (!make_filter(&resize->down, scratch, 0, down) || !make_filter(&resize->across, scratch, 1, across)) return false;
    work->tall_pitch = pitch_for(resize->across.high - resize->across.low);
    size_t tall_size = (size_t)work->tall_pitch * MAX_LANES * sizeof(int16_t);
    work->tall = part(scratch, PART_TALL, tall_size);
    work->columns = part(scratch, PART_COLUMNS, tall_size);
    work->strips = part(scratch, PART_STRIPS, 3 * (size_t)work->pitch * MAX_LANES * sizeof(int16_t));
    return work->tall && work->columns && work->strips;
}

bool prepare_shrink(Work *work, Scratch *scratch, const Plane *from, const Plane *to) {
    work->pitch = pitch_for(to->width);
    double down = fmax(1, (double)from->height / to->height), across = fmax(1, (double)from->width / to->width);
    return prepare_resize(work, scratch, (Axis){0, from->height, down, from->height, to->height, DOWN_UNIT},
                          (Axis){0, from->width, across, from->width, to->width, ACROSS_UNIT});
}

static int64_t fixed(double value) { return (int64_t)floor(value * (1 << WARP_BITS) + 0.5); }

Warp warp_of(const Program *program, int height, int width) {
    double y = (1 - height) / 2.0 - program->shift[0], x = (1 - width) / 2.0 - program->shift[1];
    double cosine = program->cosine, sine = program->sine;
    return (Warp){fixed(height / 2.0 + x * sine + y * cosine), fixed(width / 2.0 + x * cosine - y * sine),
                  fixed(cosine), fixed(sine)};
}

static Op op_of(OpKind kind, double amount) {
    /* A hue's turn is counted in eighths of a sixth of the circle, which keeps it below 1. */
    if (kind == OP_HUE) amount = (amount < 0 ? amount + 1 : amount) * 6 / 8;
    int32_t parts = (int32_t)(amount * 32768 + 0.5);
    return (Op){kind, (int16_t)(parts >> 15), (int16_t)(parts & 32767)};
}

bool is_resized(const Picture *picture, const Program *program, const Target *target) {
    int height = picture->planes[0].height, width = picture->planes[0].width;
    return program->length[0] != height || program->length[1] != width || target->height != height || target->width != width;
}

bool prepare_render(Work *work, Scratch *scratch, const Picture *picture, const Program *program, const Target *target) {
    int height = picture->planes[0].height, width = picture->planes[0].width, images = 0;
    work->pitch = pitch_for(target->width);
    work->op_count = 0;
    for (int n = 0; n < MAX_OPS; n++) {
        OpKind kind = (OpKind)program->kinds[n];
        if (kind != OP_NONE) work->ops[work->op_count++] = op_of(kind, program->amounts[n]);
        images += kind == OP_CONTRAST || kind == OP_SHARPNESS || kind == OP_WARP;
    }
    work->warp = warp_of(program, target->height, target->width);
    if (!(work->rows = part(scratch, PART_ROWS, 4 * (size_t)work->pitch * sizeof(int16_t)))) return false;
    for (int n = 0; n < 2; n++) {
        size_t size = 3 * (size_t)work->pitch * (size_t)target->height;
        work->images[n] = n < images ? part(scratch, PART_IMAGES + n, size) : NULL;
        if (n < images && !work->images[n]) return false;
    }
    work->is_resized = is_resized(picture, program, target);
    if (!work->is_resized) return true;
    Axis down = {program->begin[0], program->length[0], program->reach[0], height, target->height, DOWN_UNIT};
    Axis across = {program->begin[1], program->length[1], program->reach[1], width, target->width, ACROSS_UNIT};
    if (!prepare_resize(work, scratch, down, across)) return false;
    Resize *full = &work->resizes[0], *other = &work->resizes[1];
    *other = *full;
    if (picture->is_yuv && !(halve_filter(&other->down, &full->down, scratch, 2, target->height) &&
                             halve_filter(&other->across, &full->across, scratch, 3, target->width)))
        return false;
    work->resizes[2] = *other;
    return true;
}
