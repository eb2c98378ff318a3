/* dnl_sgemm beside OpenBLAS, both on one thread: one shape over and over, and shapes in turn. */
#include "contest.h"

#include <cblas.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct shape {
    int m, n, k;
} shape;

/* Dense products, which a contestant's calls go round. */
typedef struct cycle {
    const char *transposes; /* such as "NT" */
    float alpha, beta;
    const shape *shapes;
    int count, next;
    const float *a, *b;
    float *c;
} cycle;

static inline shape next_shape(cycle *y)
{
    shape s = y->shapes[y->next];
    y->next = y->next + 1 < y->count ? y->next + 1 : 0;
    return s;
}

static void run_ours(void *state, int64_t calls)
{
    cycle *y = state;
    char ta = y->transposes[0], tb = y->transposes[1];
    while (calls--) {
        shape s = next_shape(y);
        dnl_sgemm(ta, tb, s.m, s.n, s.k, y->alpha, y->a, ta == 'T' ? s.m : s.k, y->b,
                  tb == 'T' ? s.k : s.n, y->beta, y->c, s.n);
    }
}

static void run_openblas(void *state, int64_t calls)
{
    cycle *y = state;
    bool ta = y->transposes[0] == 'T', tb = y->transposes[1] == 'T';
    while (calls--) {
        shape s = next_shape(y);
        cblas_sgemm(CblasRowMajor, ta ? CblasTrans : CblasNoTrans, tb ? CblasTrans : CblasNoTrans,
                    s.m, s.n, s.k, y->alpha, y->a, ta ? s.m : s.k, y->b, tb ? s.k : s.n, y->beta,
                    y->c, s.n);
    }
}

/* Shapes differ in cost, so with several of them a call of the race is a whole lap. */
static void run_our_laps(void *state, int64_t laps)
{
    run_ours(state, laps * ((const cycle *)state)->count);
}

static void run_openblas_laps(void *state, int64_t laps)
{
    run_openblas(state, laps * ((const cycle *)state)->count);
}

/* `most` holds each of the shapes, and `about` goes in the title. */
static void race_cycle(const settings *s, cycle y, shape most, const char *about)
{
    problem p = make_problem("matmul m=%d n=%d k=%d weights=live", most.m, most.n, most.k);
    workload w;
    must_make_workload(&p, &w);
    y.a = w.tensors[SRC].data;
    y.b = w.tensors[WEIGHTS].data;
    y.c = w.tensors[DST].data;
    contest c = start_contest(&w.tensors[DST], "%s alpha=%g beta=%g %s%dx%dx%d", y.transposes,
                              y.alpha, y.beta, about, most.m, most.n, most.k);
    add_entrant(&c, "dnnl_lite", run_our_laps, &y);
    add_entrant(&c, "openblas", run_openblas_laps, &y)->use_threads = openblas_peer.use_threads;
    hold_contest(&c, s);
    dnl_sgemm_release();
    free_workload(&w);
}

static const cycle forms[] = {
    {.transposes = "NN", .alpha = 1},
    {.transposes = "NN", .alpha = 0.5f, .beta = 1},
    {.transposes = "NT", .alpha = 1},
    {.transposes = "TN", .alpha = 1, .beta = 1},
    {.transposes = "TT", .alpha = 2, .beta = 0.5f},
};

static void time_repeats(const settings *s)
{
    static const shape shapes[] = {
        {2, 2, 2},     {4, 4, 4},       {16, 16, 16},    {1, 64, 64},   {64, 1, 64},
        {37, 129, 75}, {64, 64, 64},    {1, 1000, 1000}, {500, 3, 500}, {500, 500, 3},
        {8, 8, 10000}, {256, 256, 256}, {769, 773, 761},
    };
    for (int i = 0; i < COUNT(shapes); i++) {
        for (int form = 0; form < COUNT(forms); form++) {
            cycle y = forms[form];
            y.shapes = &shapes[i];
            y.count = 1;
            race_cycle(s, y, shapes[i], "");
        }
    }
}

/* Each dimension is drawn from 1 to `most`, unless only the rows change. */
static void time_changes(const settings *s, cycle y, int count, int most, bool only_rows)
{
    uint64_t random = 3;
    shape *shapes = allocate((size_t)count * sizeof *shapes);
    for (int i = 0; i < count; i++) {
        shapes[i].m = 1 + (int)(next_random(&random) % (uint32_t)most);
        shapes[i].n = only_rows ? most : 1 + (int)(next_random(&random) % (uint32_t)most);
        shapes[i].k = only_rows ? most : 1 + (int)(next_random(&random) % (uint32_t)most);
    }
    y.shapes = shapes;
    y.count = count;
    char about[64];
    snprintf(about, sizeof about, "a lap of %d %s up to ", count, only_rows ? "heights" : "shapes");
    race_cycle(s, y, (shape){most, most, most}, about);
    free(shapes);
}

void time_sgemm(const settings *s)
{
    /* The library's cache holds many shapes, but with too many nearly every call misses. */
    enum { FEW = 32, MANY = 512, TOO_MANY = 4096 };
    static const int sizes[] = {16, 64, 128, 256};
    time_repeats(s);
    for (int i = 0; i < COUNT(sizes); i++) {
        time_changes(s, forms[0], FEW, sizes[i], false);
        time_changes(s, forms[0], MANY, sizes[i], true);
        for (int form = 0; form < COUNT(forms); form += 2)
            time_changes(s, forms[form], MANY, sizes[i], false);
        for (int form = 0; form < COUNT(forms); form += 2)
            time_changes(s, forms[form], TOO_MANY, sizes[i], false);
    }
}
