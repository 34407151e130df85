// NVIDIA's libcuda and libnvcuvid, as far as FFmpeg's NVDEC code uses them. Device memory is host memory.
// It decodes nothing: `find_picture` gives the surface that each picture's data stands for.
#include <stdlib.h>
#include <string.h>

enum { OK, INVALID_VALUE, OUT_OF_MEMORY };
enum { H264 = 4, HEVC = 8, AV1 = 11, CHROMA_420 = 1, HOST_MEMORY = 1, MAX_SURFACES = 32 };

// What the tests set and read.
int decodes_av1, is_full;
_Atomic int decoders_made, decoders_alive, pictures_decoded, contexts_destroyed, allocations_alive;
void *(*find_picture)(void *decoder, const char *data, unsigned length, unsigned pitch, unsigned height, unsigned bits);

// The first fields of CUDA_MEMCPY2D, CUVIDDECODECAPS, CUVIDDECODECREATEINFO and CUVIDPICPARAMS.
typedef struct { size_t x, y; int kind; char *host, *device; void *array; size_t pitch; } Side;
typedef struct { Side from, to; size_t row_bytes, rows; } Copy;
typedef struct {
    int codec, chroma;
    unsigned extra_bits, reserved[3];
    unsigned char is_supported, engines;
    unsigned short formats;
    unsigned max_width, max_height, max_blocks;
    unsigned short min_width, min_height;
} Caps;
typedef struct {
    unsigned long width, height, surfaces;
    int codec, chroma;
    unsigned long flags, extra_bits;
} Shape;
typedef struct { int blocks[2], surface, fields[3]; unsigned length; const char *data; } Picture;

typedef struct { Shape shape; unsigned pitch; void *surfaces[MAX_SURFACES]; } Decoder;

int cuDeviceGet(int *device, int number) { *device = number; return OK; }
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 512; return OK; }
int cuCtxGetCurrent(void **context) { *context = &is_full; return OK; }
int cuCtxDestroy_v2(void *context) { contexts_destroyed++; return OK; }
int cuGetErrorName(int error, const char **name) { *name = "CUDA_ERROR"; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the mock"; return OK; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = calloc(1, size); allocations_alive++; return OK; }
int cuMemFree_v2(void *memory) { free(memory); allocations_alive--; return OK; }

static char *row_of(const Side *side, size_t row) {
    return (side->kind == HOST_MEMORY ? side->host : side->device) + (side->y + row) * side->pitch + side->x;
}

int cuMemcpy2DAsync_v2(const Copy *copy, void *stream) {
    for (size_t row = 0; row < copy->rows; row++)
        memcpy(row_of(&copy->to, row), row_of(&copy->from, row), copy->row_bytes);
    return OK;
}

// An H100's gaps and least sizes.
int cuvidGetDecoderCaps(Caps *caps) {
    int is_h264 = caps->codec == H264, is_plain = !caps->extra_bits && caps->chroma == CHROMA_420;
    caps->is_supported = caps->codec == AV1 ? decodes_av1 : is_plain || !is_h264;
    caps->formats = 15;
    caps->max_width = caps->max_height = is_h264 ? 4096 : 8192;
    caps->max_blocks = 1 << 18;
    caps->min_width = is_h264 ? 48 : caps->codec == HEVC ? 144 : 128;
    caps->min_height = is_h264 ? 16 : caps->min_width;
    return OK;
}

int cuvidCreateDecoder(Decoder **made, const Shape *shape) {
    if (is_full) return OUT_OF_MEMORY;
    if (shape->surfaces > MAX_SURFACES) return INVALID_VALUE;
    *made = calloc(1, sizeof **made);
    (*made)->shape = *shape;
    (*made)->pitch = (shape->width * (shape->extra_bits ? 2 : 1) + 511) / 512 * 512;
    decoders_made++, decoders_alive++;
    return OK;
}

int cuvidDestroyDecoder(Decoder *decoder) { free(decoder); decoders_alive--; return OK; }

int cuvidDecodePicture(Decoder *decoder, const Picture *picture) {
    const Shape *shape = &decoder->shape;
    if (picture->surface < 0 || picture->surface >= shape->surfaces) return INVALID_VALUE;
    pictures_decoded++;
    unsigned bits = 8 + shape->extra_bits;
    void *found = find_picture(decoder, picture->data, picture->length, decoder->pitch, shape->height, bits);
    decoder->surfaces[picture->surface] = found;
    return found ? OK : INVALID_VALUE;
}

int cuvidMapVideoFrame64(Decoder *decoder, int surface, void **memory, unsigned *pitch, void *options) {
    *memory = decoder->surfaces[surface], *pitch = decoder->pitch;
    return *memory ? OK : INVALID_VALUE;
}
