/* The plain data that the parts of the pixel kernel share.
 *
 * module.c checks a call and describes it in these terms. prepare.c works out all that needs floating point,
 * once for every instruction set. The pixels then meet only integer arithmetic, so all sets give the same bytes.
 */
#ifndef FRAMEFEED_KERNEL_H
#define FRAMEFEED_KERNEL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__x86_64__)
#define HAS_X86_PATHS 1
#endif

enum {
    MAX_SIDE = 1 << 16,
    MAX_FACTOR = 100,
    MAX_OPS = 8,
    /* The widest vector, in 16-bit lanes. Rows of scratch memory have this much to spare. */
    MAX_LANES = 32,
    /* A line of the processor's caches, and a batch that would not stay in them. */
    LINE_BYTES = 64,
    FAR_BYTES = 1 << 23,
    /* A warp's coordinates have this many bits after the point. */
    WARP_BITS = 24,
};

typedef enum { OP_NONE, OP_BRIGHTNESS, OP_CONTRAST, OP_SATURATION, OP_HUE, OP_SHARPNESS, OP_WARP, OP_KINDS } OpKind;

/* One row of the array that draws.py makes. Lengths are in pixels. */
typedef struct {
    double begin[2], length[2]; /* The crop, down and across. */
    double reach[2];            /* How far the resize's tent filter goes to each side. */
    double cosine, sine, shift[2];
    double kinds[MAX_OPS], amounts[MAX_OPS];
} Program;

typedef struct {
    uint8_t *data, *end;
    ptrdiff_t stride;
    int height, width;
} Plane;

/* Y, U and V count in eighths of a level, and the gains have 13 bits after the point. */
typedef struct {
    int16_t black, luma, red_v, green_u, green_v, blue_u;
} Matrix;

typedef struct {
    Plane planes[3];
    bool is_yuv; /* 4:2:0, or else RGB. */
    Matrix matrix;
    bool is_packed, is_bgr; /* If packed, the first plane has three bytes a pixel, and there is no other. */
} Picture;

/* A frame of a batch. The picture lies in a window of it, and the rest is zeros. */
typedef struct {
    uint8_t *data;
    int frame_height, frame_width, top, left, height, width;
    bool is_float, is_interleaved;
    bool is_far; /* Whether its batch has FAR_BYTES or more. */
} Target;

/* Output n is the weighted sum of `taps` samples from `first[n]`. All of them lie in [low, high). */
typedef struct {
    int taps, low, high;
    int32_t *first;
    uint32_t *weights; /* Each twice over, since a 32-bit broadcast from memory is free. */
} Filter;

typedef struct {
    Filter down, across;
} Resize;

typedef struct {
    OpKind kind;
    int16_t whole, fraction; /* The amount is whole + fraction / 32768. */
} Op;

/* Pixel (y, x) comes from (y0 + x * sine + y * cosine, x0 + x * cosine - y * sine), rounded down. */
typedef struct {
    int64_t y0, x0, cosine, sine;
} Warp;

/* What one frame needs done, and the memory to do it in. */
typedef struct {
    bool is_resized;
    Resize resizes[3];
    int op_count;
    Op ops[MAX_OPS];
    Warp warp;
    ptrdiff_t pitch; /* Between the rows of all below, but for `tall`. */
    int16_t *rows;   /* Three channels, and one row to spare. */
    int16_t *strips; /* For each channel, MAX_LANES resized rows. */
    ptrdiff_t tall_pitch;
    int16_t *tall, *columns; /* A strip between the two passes of a resize, and its transpose. */
    uint8_t *images[2];      /* For operations that need a whole picture. Each row has its three channels. */
} Work;

enum { SCRATCH_PARTS = 20 };

/* One thread's memory. It only grows, since fresh pages cost more than a frame. */
typedef struct {
    void *parts[SCRATCH_PARTS];
    size_t sizes[SCRATCH_PARTS];
} Scratch;

bool program_is_sound(const Program *program, int height, int width);
Warp warp_of(const Program *program, int height, int width);
bool is_resized(const Picture *picture, const Program *program, const Target *target);
/* These two give false if memory runs out. */
bool prepare_render(Work *work, Scratch *scratch, const Picture *picture, const Program *program, const Target *target);
bool prepare_shrink(Work *work, Scratch *scratch, const Plane *from, const Plane *to);
void free_scratch(Scratch *scratch);
void clear_bars(const Target *target, size_t channels);
void render_depth(const Plane *values, const Program *program, const Target *target);

typedef struct {
    const char *name;
    void (*render)(const Work *work, const Picture *picture, const Target *target);
    void (*shrink)(const Work *work, const Plane *from, const Plane *to);
} Path;

extern const Path portable_path, avx2_path, avx512_path;

#endif
