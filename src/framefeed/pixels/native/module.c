/* The kernel's entry points. They check every size against its buffer, and then let go of the GIL.
 * _kernel.pyi describes their arguments.
 */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "kernel.h"

static const Path *paths[3];
static int path_count;

static bool refuse(const char *message) {
    PyErr_SetString(PyExc_ValueError, message);
    return false;
}

static bool is_side(int length) { return length >= 1 && length <= MAX_SIDE; }

/* A thread's scratch memory, and the path that it takes. */
typedef struct {
    const Path *path;
    Scratch scratch;
    bool is_busy;
} Worker;

static const char WORKER[] = "framefeed.pixels.worker";

static void drop_worker(PyObject *capsule) {
    Worker *worker = PyCapsule_GetPointer(capsule, WORKER);
    free_scratch(&worker->scratch);
    free(worker);
}

static PyObject *new_worker(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name)) return NULL;
    for (int n = 0; n < path_count; n++) {
        if (strcmp(name, paths[n]->name)) continue;
        Worker *worker = calloc(1, sizeof *worker);
        if (!worker) return PyErr_NoMemory();
        worker->path = paths[n];
        PyObject *capsule = PyCapsule_New(worker, WORKER, drop_worker);
        if (!capsule) free(worker);
        return capsule;
    }
    return PyErr_Format(PyExc_ValueError, "this processor has no path called %s", name);
}

/* The buffers of one call, which are held until it ends. */
typedef struct {
    Py_buffer *views;
    Py_ssize_t count;
} Held;

static Py_buffer *hold(Held *held, PyObject *object, int flags) {
    return PyObject_GetBuffer(object, &held->views[held->count], flags) ? NULL : &held->views[held->count++];
}

static bool parse_plane(Plane *plane, Held *held, PyObject *object, Py_ssize_t stride, int height, int width,
                        int value_bytes, int flags) {
    Py_buffer *view = hold(held, object, flags);
    if (!view) return false;
    Py_ssize_t row_bytes = (Py_ssize_t)width * value_bytes;
    if (stride < row_bytes || view->len < row_bytes || (view->len - row_bytes) / stride < height - 1)
        return refuse("a plane does not fit its buffer");
    *plane = (Plane){view->buf, (uint8_t *)view->buf + view->len, stride, height, width};
    return true;
}

/* `channels` becomes 1 for a picture of depth. */
static bool parse_picture(Picture *picture, int *channels, Held *held, PyObject *tuple, int flags) {
    PyObject *planes, *strides, *matrix;
    int height, width;
    if (!PyTuple_Check(tuple)) return refuse("a picture must be a tuple");
    if (!PyArg_ParseTuple(tuple, "O!O!iiO", &PyTuple_Type, &planes, &PyTuple_Type, &strides, &height, &width, &matrix))
        return false;
    Py_ssize_t count = PyTuple_Size(planes);
    picture->is_packed = PyBool_Check(matrix), picture->is_bgr = matrix == Py_True;
    picture->is_yuv = matrix != Py_None && !picture->is_packed;
    if (!is_side(height) || !is_side(width)) return refuse("a picture's side is out of range");
    if (picture->is_packed) {
        if (count != 1 || PyTuple_Size(strides) != 1) return refuse("a packed picture must have one buffer and stride");
        Py_ssize_t stride = PyLong_AsSsize_t(PyTuple_GetItem(strides, 0));
        *channels = 3;
        return !PyErr_Occurred() && parse_plane(picture->planes, held, PyTuple_GetItem(planes, 0), stride, height, width, 3, flags);
    }
    if (PyTuple_Size(strides) != count || (count != 3 && (count != 1 || picture->is_yuv)))
        return refuse("a picture must have three planes and strides, or one of depth");
    Matrix *m = &picture->matrix;
    if (picture->is_yuv &&
        !PyArg_Parse(matrix, "(hhhhhh)", &m->black, &m->luma, &m->red_v, &m->green_u, &m->green_v, &m->blue_u))
        return false;
    if (m->black < 0 || m->black > 2040) return refuse("a matrix's black is out of range");
    *channels = (int)count;
    for (int n = 0; n < count; n++) {
        int shift = n && picture->is_yuv;
        Py_ssize_t stride = PyLong_AsSsize_t(PyTuple_GetItem(strides, n));
        if (PyErr_Occurred() || !parse_plane(&picture->planes[n], held, PyTuple_GetItem(planes, n), stride,
                                             (height + shift) >> shift, (width + shift) >> shift, count == 1 ? 4 : 1, flags))
            return false;
    }
    return true;
}

typedef struct {
    Picture picture, smaller;
    int channels;
    Program program;
    Target target;
} Job;

static bool parse_program(Job *job, Held *held, PyObject *programs, Py_ssize_t number) {
    Py_buffer *view = hold(held, programs, PyBUF_SIMPLE);
    if (!view) return false;
    if (number < 0 || number >= view->len / (Py_ssize_t)sizeof(Program)) return refuse("there is no such program");
    memcpy(&job->program, (char *)view->buf + (size_t)number * sizeof(Program), sizeof(Program));
    const Plane *plane = job->picture.planes;
    if (!program_is_sound(&job->program, plane->height, plane->width) ||
        (job->channels == 1 && (job->program.length[0] < 1 || job->program.length[1] < 1)))
        return refuse("a program does not fit its picture");
    return true;
}

static bool parse_target(Job *job, Held *held, PyObject *layout, PyObject *block, Py_ssize_t position) {
    Target *t = &job->target;
    int is_float, is_interleaved;
    if (!PyArg_ParseTuple(layout, "iiiiiipp", &t->frame_height, &t->frame_width, &t->top, &t->left, &t->height, &t->width,
                          &is_float, &is_interleaved))
        return false;
    t->is_float = is_float, t->is_interleaved = is_interleaved;
    if (!is_side(t->frame_height) || !is_side(t->frame_width) || !is_side(t->height) || !is_side(t->width) || t->top < 0 ||
        t->left < 0 || t->top > t->frame_height - t->height || t->left > t->frame_width - t->width)
        return refuse("a picture does not fit its frame");
    Py_buffer *view = hold(held, block, PyBUF_WRITABLE);
    if (!view) return false;
    int64_t size = (int64_t)t->frame_height * t->frame_width * job->channels * (is_float ? 4 : 1);
    if (position < 0 || position >= view->len / size) return refuse("a frame does not fit its buffer");
    t->data = (uint8_t *)view->buf + position * size, t->is_far = view->len >= FAR_BYTES;
    if (is_float ? (uintptr_t)t->data % sizeof(float) : job->channels == 1) return refuse("a frame needs aligned floats");
    return true;
}

static bool parse_render(Job *job, Held *held, PyObject *tuple) {
    PyObject *picture, *programs, *layout, *block;
    Py_ssize_t number, position;
    return PyArg_ParseTuple(tuple, "OOnO!On", &picture, &programs, &number, &PyTuple_Type, &layout, &block, &position) &&
           parse_picture(&job->picture, &job->channels, held, picture, PyBUF_SIMPLE) &&
           parse_program(job, held, programs, number) && parse_target(job, held, layout, block, position) &&
           (!job->picture.is_packed || !is_resized(&job->picture, &job->program, &job->target) ||
            refuse("a packed picture cannot be resized"));
}

static bool run_render(Worker *worker, const Job *job) {
    clear_bars(&job->target, (size_t)job->channels);
    if (job->channels == 1) return render_depth(job->picture.planes, &job->program, &job->target), true;
    Work work;
    if (!prepare_render(&work, &worker->scratch, &job->picture, &job->program, &job->target)) return false;
    return worker->path->render(&work, &job->picture, &job->target), true;
}

static bool parse_shrink(Job *job, Held *held, PyObject *tuple) {
    PyObject *from, *to;
    int other_channels = 0;
    if (!PyArg_ParseTuple(tuple, "OO", &from, &to) ||
        !parse_picture(&job->picture, &job->channels, held, from, PyBUF_SIMPLE) ||
        !parse_picture(&job->smaller, &other_channels, held, to, PyBUF_WRITABLE))
        return false;
    bool is_packed = job->picture.is_packed || job->smaller.is_packed;
    return (job->channels == 3 && other_channels == 3 && !is_packed) || refuse("these pictures cannot be shrunk");
}

static bool run_shrink(Worker *worker, const Job *job) {
    for (int n = 0; n < 3; n++) {
        Work work;
        const Plane *from = &job->picture.planes[n], *to = &job->smaller.planes[n];
        if (!prepare_shrink(&work, &worker->scratch, from, to)) return false;
        worker->path->shrink(&work, from, to);
    }
    return true;
}

enum { VIEWS_A_JOB = 6 };

static PyObject *call(PyObject *arguments, bool (*parse)(Job *, Held *, PyObject *), bool (*run)(Worker *, const Job *)) {
    PyObject *capsule, *tuples;
    if (!PyArg_ParseTuple(arguments, "OO!", &capsule, &PyTuple_Type, &tuples)) return NULL;
    Worker *worker = PyCapsule_GetPointer(capsule, WORKER);
    if (!worker) return NULL;
    if (worker->is_busy) return refuse("another thread is using this worker"), NULL;
    worker->is_busy = true;
    Py_ssize_t count = PyTuple_Size(tuples);
    Job *jobs = calloc((size_t)count + 1, sizeof(Job));
    Held held = {calloc((size_t)count + 1, VIEWS_A_JOB * sizeof(Py_buffer)), 0};
    bool is_sound = jobs && held.views;
    for (Py_ssize_t n = 0; n < count && is_sound; n++) {
        PyObject *tuple = PyTuple_GetItem(tuples, n);
        is_sound = PyTuple_Check(tuple) ? parse(&jobs[n], &held, tuple) : refuse("a job must be a tuple");
    }
    if (is_sound) {
        PyThreadState *state = PyEval_SaveThread();
        for (Py_ssize_t n = 0; n < count && is_sound; n++) is_sound = run(worker, &jobs[n]);
        PyEval_RestoreThread(state);
    }
    while (held.count) PyBuffer_Release(&held.views[--held.count]);
    free(held.views);
    free(jobs);
    worker->is_busy = false;
    if (is_sound) Py_RETURN_NONE;
    return PyErr_Occurred() ? NULL : PyErr_NoMemory();
}

static PyObject *render(PyObject *Py_UNUSED(module), PyObject *arguments) { return call(arguments, parse_render, run_render); }
static PyObject *shrink(PyObject *Py_UNUSED(module), PyObject *arguments) { return call(arguments, parse_shrink, run_shrink); }

static PyObject *path_names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyObject *names = PyTuple_New(path_count);
    for (int n = 0; names && n < path_count; n++) {
        PyObject *name = PyUnicode_FromString(paths[n]->name);
        if (!name || PyTuple_SetItem(names, n, name)) Py_CLEAR(names);
    }
    return names;
}

static PyMethodDef methods[] = {
    {"paths", path_names, METH_NOARGS, NULL},
    {"worker", new_worker, METH_VARARGS, NULL},
    {"render", render, METH_VARARGS, NULL},
    {"shrink", shrink, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_kernel", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__kernel(void) {
    path_count = 0;
#ifdef HAS_X86_PATHS
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) paths[path_count++] = &avx512_path;
    if (__builtin_cpu_supports("avx2")) paths[path_count++] = &avx2_path;
#endif
    paths[path_count++] = &portable_path;
    return PyModule_Create(&definition);
}
