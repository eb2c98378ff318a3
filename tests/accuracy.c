/* Sweeps the f32 range through every activation and derivative, on every back end, and holds each
 * to the bound in docs/accuracy.md.
 *
 * `accuracy --stride N [NAME]` tries every Nth bit pattern, so 1 is exhaustive, and prints the rows
 * of that page's table. */
#include "check.h"
#include "reference_post.h"
#include "reference_types.h"

#include <fenv.h>
#include <float.h>

enum {
    BLOCK = 4096,
    DEFAULT_STRIDE = 8191 /* odd, so that the low bits vary */
};

#define MAX_ULPS 4.0
#define CANCELS_BELOW (-0.25)
#define MAX_CANCELLED_ERROR 1e-7
#define FLUSHES_BELOW 1e-36

typedef enum error_bound {
    EXACT,   /* the nearest float */
    CLOSE,   /* within MAX_ULPS */
    FLUSHES, /* the same, or 0 for a result under FLUSHES_BELOW */
    CANCELS, /* the same, but within MAX_CANCELLED_ERROR for x under CANCELS_BELOW */
    ROUGH,   /* the same, with twice those errors */
    ABSENT   /* there is no such function */
} error_bound;

typedef struct activation_case {
    const char *name;
    dnl_post post;
    error_bound forward, derivative;
} activation_case;

typedef struct worst_error {
    double ulps, absolute;
} worst_error;

/* One function on every back end, and the worst that they have done so far. */
typedef struct sweep {
    dnl_post post;
    error_bound bound;
    dnl_op *ops[DNL_ISA_AMX];
    worst_error worst;
} sweep;

static check_isa_list isas;

static float float_of(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A map of `count` elements. For a derivative, src is the gradient. */
static dnl_op *make_map(dnl_post post, int count, dnl_isa isa)
{
    dnl_map_desc desc = {.src = DNL_TENSOR(DNL_F32, count), .post = {post}};
    desc.options.max_isa = isa;
    dnl_error error;
    dnl_op *op = dnl_map(&desc, &error);
    CHECK_THAT(op, "%s", error.message);
    return op;
}

/* ---- Judging one result ---------------------------------------------------------------------- */

/* The gap between floats at x. It is ref_ulp without the calls, which would slow a sweep down. */
static double ulp_at(double x)
{
    uint64_t bits;
    x = ref_clip(fabs(x), FLT_MIN, FLT_MAX);
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7FF0000000000000u;
    memcpy(&x, &bits, sizeof x);
    return x * FLT_EPSILON;
}

/* Infinity counts as the float after the largest, so that overflow is judged as rounding is. */
static double distance(double a, double b)
{
    return fabs(ref_clip(a, -0x1p128, 0x1p128) - ref_clip(b, -0x1p128, 0x1p128));
}

static bool accepts(sweep *s, float x, float got, double wanted)
{
    if (isnan(got) || isnan(wanted))
        return isnan(got) && isnan(wanted);
    if (isinf(x))
        return got == (float)wanted;

    double error = distance(got, wanted);
    double allowance = s->bound == ROUGH ? 2 : 1;
    if ((s->bound == CANCELS || s->bound == ROUGH) && x < CANCELS_BELOW) {
        s->worst.absolute = error > s->worst.absolute ? error : s->worst.absolute;
        return error <= allowance * MAX_CANCELLED_ERROR;
    }
    if (s->bound == FLUSHES && got == 0 && error < FLUSHES_BELOW)
        return true;
    double ulps = error / ulp_at(wanted);
    s->worst.ulps = ulps > s->worst.ulps ? ulps : s->worst.ulps;
    return s->bound == EXACT ? got == (float)wanted : ulps <= allowance * MAX_ULPS;
}

/* ---- Sweeps ---------------------------------------------------------------------------------- */

static bool try_block(sweep *s, const float *x)
{
    static float ones[BLOCK], got[BLOCK];
    static double wanted[BLOCK];
    bool derivative = s->post.derivative;
    for (int i = 0; i < BLOCK; i++) {
        ones[i] = 1;
        wanted[i] = derivative ? ref_derivative(&s->post, x[i]) : ref_activation(&s->post, x[i]);
    }

    dnl_args args = {.src = derivative ? ones : x, .dst = got, .post = {derivative ? x : NULL}};
    for (int k = 0; k < isas.count; k++) {
        if (!s->ops[k] || !CHECK(dnl_run(s->ops[k], &args) == DNL_OK))
            return false;
        for (int i = 0; i < BLOCK; i++)
            if (!accepts(s, x[i], got[i], wanted[i]))
                return check_fail("%s gives %.9g at %.9g, not %.9g", check_isa_word(isas.isa[k]),
                                  got[i], x[i], wanted[i]);
    }
    return true;
}

/* The ends of the range, the kinks, and where a function clamps, overflows or underflows: each with
 * both signs and its nearest neighbours. */
static bool try_special_values(sweep *s)
{
    static const float centres[] = {0,      FLT_MIN, INFINITY, 0.5f,    1,      1.5f, 2.5f,
                                    3,      10,      10.03f,   10.05f,  13.26f, 20,   44,
                                    0x1p23, 88,      88.7228f, 103.97f, 176};
    enum { REACH = 32 };
    float x[BLOCK] = {NAN, -NAN};
    int count = 2;
    for (int i = 0; i < COUNT(centres); i++) {
        uint32_t bits = ref_encode(DNL_F32, centres[i]);
        for (uint32_t other = bits - REACH; other != bits + REACH; other++) {
            x[count++] = float_of(other);
            x[count++] = float_of(other ^ 0x80000000u);
        }
    }
    return try_block(s, x);
}

static worst_error measure(dnl_post post, error_bound bound, uint64_t stride)
{
    sweep s = {.post = post, .bound = bound};
    for (int k = 0; k < isas.count; k++)
        s.ops[k] = make_map(post, BLOCK, isas.isa[k]);

    bool good = try_special_values(&s);
    for (uint64_t bits = 0; good && bits <= UINT32_MAX;) {
        float x[BLOCK];
        for (int i = 0; i < BLOCK; i++, bits += stride)
            x[i] = float_of((uint32_t)bits);
        good = try_block(&s, x);
    }

    for (int k = 0; k < isas.count; k++)
        dnl_destroy(s.ops[k]);
    return s.worst;
}

/* Rounded up, so that the table never understates. */
static void print_cell(error_bound bound, worst_error worst)
{
    if (bound == ABSENT || worst.ulps == 0)
        printf(" %s |", bound == ABSENT ? "none" : "exact");
    else if (bound == CANCELS || bound == ROUGH)
        printf(" %.1f; %.1fe-8 |", ceil(worst.ulps * 10) / 10, ceil(worst.absolute * 1e9) / 10);
    else
        printf(" %.1f%s |", ceil(worst.ulps * 10) / 10, bound == FLUSHES ? ", flushes" : "");
}

static void sweep_activations(uint64_t stride, bool prints)
{
    const activation_case cases[] = {
        {"relu", dnl_activation(DNL_RELU), EXACT, EXACT},
        {"leaky_relu_0.01", dnl_leaky_relu(0.01f), EXACT, EXACT},
        {"leaky_relu_-2", dnl_leaky_relu(-2), EXACT, EXACT},
        {"elu_1", dnl_elu(1), CLOSE, FLUSHES},
        {"elu_1.6733", dnl_elu(1.6733f), CLOSE, FLUSHES},
        {"gelu", dnl_activation(DNL_GELU), ROUGH, CANCELS},
        {"gelu_tanh", dnl_activation(DNL_GELU_TANH), CANCELS, CANCELS},
        {"tanh", dnl_activation(DNL_TANH), CLOSE, FLUSHES},
        {"sigmoid", dnl_activation(DNL_SIGMOID), FLUSHES, FLUSHES},
        {"swish", dnl_activation(DNL_SWISH), FLUSHES, CANCELS},
        {"hardswish", dnl_activation(DNL_HARDSWISH), CLOSE, CANCELS},
        {"hardsigmoid", dnl_activation(DNL_HARDSIGMOID), CANCELS, EXACT},
        {"mish", dnl_activation(DNL_MISH), FLUSHES, CANCELS},
        {"softplus", dnl_activation(DNL_SOFTPLUS), FLUSHES, FLUSHES},
        {"clip", dnl_clip(-1.25f, 6), EXACT, EXACT},
        {"linear", dnl_linear(0.3f, -1.7f), CLOSE, EXACT},
        {"abs", dnl_activation(DNL_ABS), EXACT, EXACT},
        {"square", dnl_activation(DNL_SQUARE), EXACT, EXACT},
        {"sqrt", dnl_activation(DNL_SQRT), EXACT, CLOSE},
        {"exp", dnl_activation(DNL_EXP), CLOSE, CLOSE},
        {"log", dnl_activation(DNL_LOG), CLOSE, EXACT},
        {"round", dnl_activation(DNL_ROUND), EXACT, ABSENT},
        {"pow_0", dnl_pow(0), EXACT, EXACT},
        {"pow_1", dnl_pow(1), EXACT, EXACT},
        {"pow_2", dnl_pow(2), EXACT, EXACT},
        {"pow_4", dnl_pow(4), CLOSE, CLOSE},
        {"pow_5", dnl_pow(5), CLOSE, CLOSE},
        {"pow_0.5", dnl_pow(0.5f), EXACT, CLOSE},
        {"pow_-1", dnl_pow(-1), EXACT, CLOSE},
        {"pow_-2", dnl_pow(-2), CLOSE, CLOSE},
        {"pow_0.1", dnl_pow(0.1f), CLOSE, CLOSE},
        {"pow_-7.3", dnl_pow(-7.3f), CLOSE, CLOSE},
        {"pow_100", dnl_pow(100), CLOSE, CLOSE},
    };
    for (const activation_case *c = cases; c < cases + COUNT(cases); c++) {
        if (!check_test("%s", c->name))
            continue;
        dnl_post derivative = dnl_derivative(c->post, DNL_TENSOR(DNL_F32, BLOCK));
        worst_error forward = measure(c->post, c->forward, stride), backward = {0, 0};
        if (c->derivative != ABSENT)
            backward = measure(derivative, c->derivative, stride);
        if (prints) {
            printf("| %s |", c->name);
            print_cell(c->forward, forward);
            print_cell(c->derivative, backward);
            printf("\n");
        }
    }
}

/* ---- Single values --------------------------------------------------------------------------- */

/* Results that a convention settles, written out so that they do not rest on the reference. */
static void conventions(dnl_isa isa)
{
    const dnl_tensor one = DNL_TENSOR(DNL_F32, 1);
    const struct {
        dnl_post post;
        float src, saved, wanted;
    } cases[] = {
        /* Kinks. */
        {dnl_derivative(dnl_activation(DNL_RELU), one), 8, 0, 0},
        {dnl_derivative(dnl_leaky_relu(0.25f), one), 8, 0, 2},
        {dnl_derivative(dnl_elu(0.5f), one), 8, 0, 4},
        {dnl_derivative(dnl_activation(DNL_ABS), one), 8, 0, 0},
        {dnl_derivative(dnl_clip(0, 6), one), 8, 0, 0},
        {dnl_derivative(dnl_clip(0, 6), one), 8, 6, 0},
        {dnl_derivative(dnl_activation(DNL_HARDSIGMOID), one), 8, 3, 0},
        {dnl_derivative(dnl_activation(DNL_HARDSWISH), one), 8, -3, 0},
        {dnl_derivative(dnl_activation(DNL_HARDSWISH), one), 8, 3, 8},
        /* A closed gate stops any gradient. */
        {dnl_derivative(dnl_activation(DNL_RELU), one), NAN, -1, 0},
        {dnl_derivative(dnl_clip(0, 6), one), INFINITY, 7, 0},
        {dnl_derivative(dnl_activation(DNL_HARDSIGMOID), one), NAN, 4, 0},
        {dnl_derivative(dnl_activation(DNL_HARDSWISH), one), INFINITY, -4, 0},
        /* Values that are exact although the function is not. */
        {dnl_activation(DNL_EXP), 0, 0, 1},
        {dnl_activation(DNL_LOG), 1, 0, 0},
        {dnl_activation(DNL_SIGMOID), 0, 0, 0.5f},
        {dnl_activation(DNL_TANH), 100, 0, 1},
        {dnl_activation(DNL_GELU), 10.6f, 0, 10.6f},
        {dnl_activation(DNL_GELU), -14, 0, 0},
        /* Extreme parameters. */
        {dnl_leaky_relu(0), -INFINITY, 0, 0},
        {dnl_clip(-INFINITY, INFINITY), -FLT_MAX, 0, -FLT_MAX},
        {dnl_pow(INFINITY), -1, 0, 1},
        {dnl_pow(INFINITY), 1 + FLT_EPSILON, 0, INFINITY},
        {dnl_pow(-INFINITY), -2, 0, 0},
        {dnl_pow(16777215), -1, 0, -1},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        float got = NAN;
        dnl_args args = {.src = &cases[i].src, .dst = &got};
        args.post[0] = cases[i].post.derivative ? &cases[i].saved : NULL;
        dnl_op *op = make_map(cases[i].post, 1, isa);
        CHECK(dnl_run(op, &args) == DNL_OK);
        CHECK_THAT(got == cases[i].wanted, "case %d, of %s, gives %.9g, not %.9g", i,
                   ref_post_name(cases[i].post.kind), got, cases[i].wanted);
        dnl_destroy(op);
    }
}

/* Other rounding modes cost accuracy, but must not take a clamped argument out of range. */
static void directed_rounding(dnl_isa isa)
{
    static const int modes[] = {FE_UPWARD, FE_DOWNWARD, FE_TOWARDZERO};
    static const float x[] = {-1000, -88, -13.5f, -1.39f, -1e-6f, 1e-6f, 0.7f, 13.5f, 88, 1000};
    for (int i = 0; i < 2 * (DNL_LOG - DNL_RELU + 1); i++) {
        dnl_post post = dnl_activation((dnl_post_kind)(DNL_RELU + i / 2));
        if (i % 2)
            post = dnl_derivative(post, DNL_TENSOR(DNL_F32, COUNT(x)));
        float got[COUNT(x)];
        dnl_args args = {.src = x, .dst = got, .post = {post.derivative ? x : NULL}};
        dnl_op *op = make_map(post, COUNT(x), isa);
        for (int m = 0; m < COUNT(modes); m++) {
            fesetround(modes[m]);
            dnl_status status = dnl_run(op, &args);
            fesetround(FE_TONEAREST);
            for (int j = 0; j < COUNT(x) && CHECK(status == DNL_OK); j++) {
                double wanted = ref_post(&post, x[j], x[j]);
                double allowed = 1e-3 * ref_clip(fabs(wanted), 1, FLT_MAX);
                CHECK_THAT(isnan(wanted) ? isnan(got[j]) : distance(got[j], wanted) <= allowed,
                           "%s%s in mode %d gives %.9g at %.9g, not %.9g", ref_post_name(post.kind),
                           post.derivative ? "'" : "", m, got[j], x[j], wanted);
            }
        }
        dnl_destroy(op);
    }
}

int main(int argc, char **argv)
{
    uint64_t stride = DEFAULT_STRIDE;
    bool has_stride = argc > 1 && strcmp(argv[1], "--stride") == 0;
    if (has_stride) {
        stride = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
        if (stride == 0 || stride > UINT32_MAX) {
            printf("usage: %s [--stride N] [NAME], with N from 1 to 2^32 - 1\n", argv[0]);
            return 2;
        }
        argv[2] = argv[0];
        argv += 2;
        argc -= 2;
    }
    check_begin(argc, argv);
    isas = check_isas();
    sweep_activations(stride, has_stride);
    RUN_ON_EACH_ISA(conventions);
    RUN_ON_EACH_ISA(directed_rounding);
    return check_end();
}
