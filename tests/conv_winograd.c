/* Winograd's method and its guard. The reference's tolerance for an output comes from that output's
 * own window, so it fails any that a distant outlier has spoiled. */
#define _GNU_SOURCE
#include "support/generate.h"

enum { CHANNELS = 32, SIDE = 22, VARIANTS = 8, GRADIENT_VARIANTS = 4 };

/* The variants are each pass that reads weights, each layout, and constant or live weights. After
 * those come the weights' gradient in each layout, with src or diff_dst as the one to be harmed. */
static problem variant_of(int variant, int channels, dnl_isa isa)
{
    recipe r = square_conv(DNL_F32, DNL_F32, channels, channels, SIDE, 3);
    r.pass = variant & 1 ? DNL_BACKWARD_DATA : DNL_FORWARD;
    if (variant >= VARIANTS)
        r.pass = DNL_BACKWARD_WEIGHTS;
    r.isa = isa;
    problem p = plain_conv(&r, variant & 2);
    p.tensor[WEIGHTS].constant = variant & 4;
    return p;
}

static bool open_winograd(trial *t, const problem *p)
{
    return trial_open(t, p) && (is_winograd(t->op) || trial_fail(t, "it is not Winograd's"));
}

/* ---- Data that must not spread --------------------------------------------------------------- */

typedef enum harm { FEW_PIXELS, ONE_WEIGHT, MASK, STRIPES, ONE_CHANNEL, EVERYWHERE } harm;

static const struct hazard {
    const char *name;
    harm harm;
    double value; /* it replaces a few pixels or one weight, and multiplies in the other cases */
} hazards[] = {
    {"outlier_1e4", FEW_PIXELS, 1e4},
    {"outlier_1e8", FEW_PIXELS, -1e8},
    {"outlier_near_overflow", FEW_PIXELS, 1e37},
    {"infinity", FEW_PIXELS, INFINITY},
    {"nan", FEW_PIXELS, NAN},
    {"weight_1e8", ONE_WEIGHT, 1e8},
    {"infinite_weight", ONE_WEIGHT, -INFINITY},
    {"nan_weight", ONE_WEIGHT, NAN},
    {"masked", MASK, 0},
    {"faint_region", MASK, 1e-6},
    {"stripes", STRIPES, 0},
    {"loud_channel", ONE_CHANNEL, 1e6},
    {"all_zero", EVERYWHERE, 0},
    {"all_tiny", EVERYWHERE, 1e-25},
    {"all_near_overflow", EVERYWHERE, 1e36},
};

static bool is_harmed(harm kind, const int64_t *index)
{
    int64_t y = index[2], x = index[3];
    switch (kind) {
    case MASK: return (y - 9) * (y - 9) + (x - 12) * (x - 12) < 40;
    case STRIPES: return x % 5 != 0;
    case ONE_CHANNEL: return index[1] == CHANNELS - 1;
    default: return true;
    }
}

static void apply(const struct hazard *h, int variant, trial *t)
{
    int role = h->harm == ONE_WEIGHT ? WEIGHTS : variant & 1 ? DST : SRC;
    const dnl_tensor *tensor = &t->tensor[role];
    float *values = t->before[role].first;
    int count = (int)tensor_elements(tensor);
    if (h->harm == FEW_PIXELS || h->harm == ONE_WEIGHT) {
        values[random_int(0, count - 1)] = (float)h->value;
        if (h->harm == FEW_PIXELS)
            values[random_int(0, count - 1)] = values[one_in(2) ? 0 : count - 1] = (float)h->value;
    } else {
        for (cursor at = cursor_over(tensor); at.inside; cursor_step(&at))
            if (is_harmed(h->harm, at.index))
                values[cursor_offset(&at, tensor)] *= (float)h->value;
    }
    trial_reload(t, role);
}

/* The sum shows a tile that is finished twice, once by each method. */
static void check_hazard(const struct hazard *h, int variant, problem p)
{
    if (one_in(2))
        p.post[0] = dnl_sum(1);
    trial t;
    if (open_winograd(&t, &p)) {
        trial_prepare(&t, 0);
        apply(h, variant, &t);
        if (trial_expect(&t, trial_run(&t), DNL_OK))
            trial_verify(&t);
    }
    trial_close(&t);
}

/* The guard must follow a dilated kernel's lattices, and all the chunks of a long one. */
static void wide_kernels(dnl_isa isa)
{
    static const int shapes[][4] = {{3, 3, 2, 2}, {3, 3, 3, 1}, {1, 7, 1, 1}, {1, 11, 1, 3}};
    for (int i = 0; i < COUNT(hazards) * COUNT(shapes); i++) {
        recipe r = square_conv(DNL_F32, DNL_F32, CHANNELS, CHANNELS, 24, 3);
        for (int d = 0; d < 2; d++) {
            r.kernel[d] = shapes[i % COUNT(shapes)][d];
            r.conv.dilation[d] = shapes[i % COUNT(shapes)][2 + d];
            r.conv.padding[d] = r.kernel[d] / 2 * r.conv.dilation[d];
        }
        r.isa = isa;
        problem p = plain_conv(&r, one_in(2));
        p.tensor[WEIGHTS].constant = true;
        check_hazard(&hazards[i / COUNT(shapes)], 0, p);
    }
}

/* An outlier just too small for the guard is the worst case, for which the manual gives a bound. It
 * is in terms of a window's size: the sum of each |input| times its channel's largest |weight|. */
static void outliers_below_the_guard(dnl_isa isa)
{
    enum { DEEP = 64, WIDE = 14, INNER = WIDE - 2 };
    static float x[DEEP][WIDE][WIDE], w[DEEP][DEEP][9], y[DEEP][INNER][INNER];
    float largest[DEEP] = {0};
    for (int i = 0; i < DEEP * DEEP * 9; i++) {
        float weight = w[i / 9 / DEEP][i / 9 % DEEP][i % 9] = (float)random_int(-1000, 1000) / 1000;
        largest[i / 9 % DEEP] = fmaxf(largest[i / 9 % DEEP], fabsf(weight));
    }
    dnl_conv_desc desc = {.src = DNL_TENSOR(DNL_F32, 1, DEEP, WIDE, WIDE),
                          .weights = DNL_CONSTANT(w, DNL_F32, DEEP, DEEP, 3, 3),
                          .options.max_isa = isa};
    dnl_op *op = dnl_conv(&desc, NULL);
    CHECK(is_winograd(op));
    double worst = 0;
    for (int outlier = 4000; outlier < 24000; outlier += 1000) {
        for (int i = 0; i < DEEP * WIDE * WIDE; i++)
            x[i / WIDE / WIDE][i / WIDE % WIDE][i % WIDE] = (float)random_int(-1000, 1000) / 1000;
        x[random_int(0, DEEP - 1)][random_int(0, WIDE - 1)][random_int(0, WIDE - 1)] =
            (float)outlier;
        CHECK(dnl_run(op, &(dnl_args){.src = x, .dst = y}) == DNL_OK);
        for (int at = 0; at < 8 * INNER * INNER; at++) {
            int output = at / INNER / INNER * 9, row = at / INNER % INNER, column = at % INNER;
            double sum = 0, size = 0;
            for (int i = 0; i < DEEP * 9; i++) {
                double input = x[i / 9][row + i % 9 / 3][column + i % 3];
                sum += input * w[output][i / 9][i % 9];
                size += fabs(input) * largest[i / 9];
            }
            worst = fmax(worst, fabs(y[output][row][column] - sum) / size);
        }
    }
    CHECK_THAT(worst <= 1.5e-4, "an error of %g of a window's size", worst);
    dnl_destroy(op);
}

/* Nothing of a bad run or of bad weights may linger in the op. */
static void recovers(dnl_isa isa)
{
    static const struct hazard bad[] = {{"", FEW_PIXELS, NAN}, {"", ONE_WEIGHT, NAN}};
    for (int i = 0; i < 4; i++) {
        problem p = variant_of(i % 2 * 6, CHANNELS, isa);
        trial t;
        if (open_winograd(&t, &p)) {
            trial_prepare(&t, 0);
            apply(&bad[i / 2], 0, &t);
            trial_expect(&t, trial_run(&t), DNL_OK);
            fill(&p, WEIGHTS, &t.tensor[WEIGHTS], DNL_F32, t.before[WEIGHTS].first);
            trial_reload(&t, WEIGHTS);
            trial_check_run(&t, 0);
        }
        trial_close(&t);
    }
}

/* An image one pixel high or wide, whose last taps meet only padding. Their gradient is exactly 0.
 */
static void idle_taps(dnl_isa isa)
{
    for (int axis = 0; axis < 2; axis++) {
        recipe r = square_conv(DNL_F32, DNL_F32, 64, 64, 200, 3);
        r.image[axis] = 1;
        r.conv.padding_end[axis] = 3;
        r.pass = DNL_BACKWARD_WEIGHTS;
        r.isa = isa;
        problem p = plain_conv(&r, true);
        check_problem(&p);
    }
}

/* ---- Ordinary data --------------------------------------------------------------------------- */

/* The root mean square of the error over that of the sums, on a sample of them. */
static double typical_error(trial *t)
{
    trial_prepare(t, 0);
    trial_expect(t, trial_run(t), DNL_OK);
    inputs in = {t->problem, t->tensor, t->before, false};
    factors f = factors_of(&in);
    int role = output_role(t->problem);
    double errors = 0, sums = 0;
    for (cursor at = cursor_over(&t->tensor[role]); at.inside; cursor_step(&at)) {
        if (at.flat % 13)
            continue;
        double want = conv_sum_at(&f.conv, &at, 0).sum;
        double got = ref_load(DNL_F32, t->live[role].first, cursor_offset(&at, &t->tensor[role]));
        errors += (got - want) * (got - want);
        sums += want * want;
    }
    free(f.a);
    free(f.b);
    return sqrt(errors / sums);
}

static void usual_accuracy(dnl_isa isa)
{
    for (int variant = 0; variant < VARIANTS + GRADIENT_VARIANTS; variant++) {
        problem p = variant_of(variant, 64, isa);
        p.tensor[BIAS] = (dnl_tensor){0};
        trial t;
        if (open_winograd(&t, &p)) {
            double error = typical_error(&t);
            CHECK_THAT(error < 1.5e-6, "variant %d is off by %g", variant, error);
        }
        trial_close(&t);
    }
}

/* On exact data the reference allows the plain sum no error at all. */
static void direct_opts_out(dnl_isa isa)
{
    for (int variant = 0; variant < VARIANTS + GRADIENT_VARIANTS; variant++) {
        problem p = variant_of(variant, CHANNELS, isa);
        p.conv.algorithm = DNL_DIRECT;
        p.data = EXACT_DATA;
        check_problem(&p);
    }
}

int main(int argc, char **argv)
{
    check_begin(argc, argv);
    check_isa_list list = check_isas();
    /* Each hazard meets half of the variants on a back end, and the other half on the next. */
    for (int level = 0; level < list.count; level++) {
        static const int halves[2][4] = {{0, 3, 5, 6}, {1, 2, 4, 7}};
        dnl_isa isa = list.isa[level];
        for (int i = 0; i < 4 * COUNT(hazards); i++) {
            int variant = halves[level % 2][i % 4];
            if (check_test("%s/%s/%d", hazards[i / 4].name, check_isa_word(isa), variant))
                check_hazard(&hazards[i / 4], variant, variant_of(variant, CHANNELS, isa));
            variant = VARIANTS + i % GRADIENT_VARIANTS;
            if (hazards[i / 4].harm != ONE_WEIGHT &&
                check_test("%s/%s/%d", hazards[i / 4].name, check_isa_word(isa), variant))
                check_hazard(&hazards[i / 4], variant, variant_of(variant, CHANNELS, isa));
        }
    }
    RUN_ON_EACH_ISA(wide_kernels);
    RUN_ON_EACH_ISA(recovers);
    RUN_ON_EACH_ISA(outliers_below_the_guard);
    RUN_ON_EACH_ISA(idle_taps);
    RUN_ON_EACH_ISA(usual_accuracy);
    RUN_ON_EACH_ISA(direct_opts_out);
    return check_end();
}
