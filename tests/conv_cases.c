/* Convolutions with known results: the kinds of fault that users of other kernel libraries have
 * reported, and the limits of size. */
#define _GNU_SOURCE
#include "support/generate.h"

/* ---- Small layers of ones -------------------------------------------------------------------- */

/* Each string has a digit for each place along one dimension, and is all ones if left out. The
 * result is `scale` times the product of its digits. */
static const struct known {
    const char *name;
    recipe layer; /* its types are f32 if left out */
    const char *src_channels, *channels, *rows, *columns;
    double scale, bias, zero_point;
} knowns[] = {
    /* clang-format off */
    {"u8_three_channels", {.src = DNL_U8, .weights = DNL_S8, .n = 5, .k = 3, .image = {6, 21}, .kernel = {5, 5}},
     .scale = 75},
    {"s8_three_channels", {.src = DNL_S8, .weights = DNL_S8, .n = 5, .k = 3, .image = {6, 21}, .kernel = {5, 5}},
     .scale = 75},
    {"s8_uneven_padding", {.src = DNL_S8, .weights = DNL_S8, .n = 1, .k = 1, .image = {4, 9}, .kernel = {2, 4},
                           .conv = {.padding_begin = {0, 1}, .padding_end = {0, 2}}},
     .scale = 1, .columns = "688888864"},
    {"zero_point",        {.src = DNL_U8, .weights = DNL_S8, .n = 17, .k = 5, .image = {4, 5}, .kernel = {3, 3},
                           .conv.padding = {1, 1}},
     .scale = 5, .rows = "2332", .columns = "23332", .zero_point = 200},
    {"wide_padding",      {.n = 17, .k = 16, .image = {3, 3}, .kernel = {3, 3}, .conv.padding = {4, 4}},
     .scale = 16, .rows = "001232100", .columns = "001232100", .bias = 0.5},
    {"strided_dilated",   {.pass = DNL_BACKWARD_DATA, .n = 1, .k = 1, .image = {1, 10}, .kernel = {1, 3},
                           .conv = {.stride = {1, 2}, .dilation = {1, 2}}},
     .scale = 1, .columns = "1020302010"},
    {"depthwise_weights", {.pass = DNL_BACKWARD_WEIGHTS, .n = 1, .k = 1, .image = {6, 6}, .kernel = {3, 3},
                           .conv = {.groups = 19, .stride = {2, 2}, .padding = {1, 1}}},
     .scale = 1, .rows = "233", .columns = "233"},
    {"groups_apart",      {.n = 8, .k = 2, .image = {1, 1}, .kernel = {1, 1}, .conv.groups = 2},
     .scale = 1, .src_channels = "0001", .channels = "0000000011111111"},
    {"edges",             {.n = 16, .k = 16, .image = {13, 13}, .kernel = {3, 3}, .conv.padding = {1, 1}},
     .scale = 16, .rows = "2333333333332", .columns = "2333333333332"},
    {"edges_backward",    {.pass = DNL_BACKWARD_DATA, .n = 32, .k = 32, .image = {9, 9}, .kernel = {3, 3},
                           .conv.padding = {1, 1}},
     .scale = 32, .rows = "233333332", .columns = "233333332"},
    /* clang-format on */
};

static int digit(const char *digits, int64_t place)
{
    return digits ? digits[place] - '0' : 1;
}

static problem known_problem(const struct known *k, bool channels_last, dnl_isa isa)
{
    recipe r = k->layer;
    r.src = r.src ? r.src : DNL_F32;
    r.weights = r.weights ? r.weights : DNL_F32;
    r.dst = DNL_F32;
    r.m = 1;
    r.dimensions = 2;
    r.isa = isa;
    problem p = plain_conv(&r, channels_last);
    if (k->zero_point != 0)
        p.tensor[SRC_ZERO] = DNL_TENSOR(DNL_S32, 1);
    return p;
}

static double known_input(const struct known *k, int role, const cursor *at)
{
    switch (role) {
    case SRC: return digit(k->src_channels, at->index[1]) + k->zero_point;
    case BIAS: return k->bias;
    case SRC_ZERO: return k->zero_point;
    default: return 1;
    }
}

static void expect_known(const struct known *k, const trial *t, const buffer *result)
{
    int role = output_role(t->problem);
    dnl_tensor output = tensor_resolved(t->problem->tensor[role]);
    for (cursor at = cursor_over(&output); at.inside; cursor_step(&at)) {
        double sum = k->scale * digit(k->channels, at.index[1]) * digit(k->rows, at.index[2]) *
                     digit(k->columns, at.index[3]);
        range want = range_widened(range_of(sum + k->bias), 0, is_winograd(t->op) ? 1e-5 * sum : 0);
        double got = ref_load(DNL_F32, result->first, cursor_offset(&at, &output));
        if (!range_holds(want, got)) {
            trial_mismatch(t, role, &at, want, got);
            return;
        }
    }
}

/* With `sparse`, only the pages that hold an element of src or dst are mapped. */
static void check_known(const struct known *k, const problem *p, bool sparse)
{
    trial t;
    void *pointer[ROLES] = {0};
    bool open = trial_open(&t, p);
    for (int role = 0; role < ROLES && open; role++) {
        dnl_tensor tensor = tensor_resolved(p->tensor[role]);
        if (!tensor.type)
            continue;
        t.live[role] = sparse ? buffer_sparse(&tensor) : buffer_for(&tensor, AT_END);
        pointer[role] = t.live[role].first;
        for (cursor at = cursor_over(&tensor); at.inside; cursor_step(&at))
            ref_store(tensor.type, pointer[role], cursor_offset(&at, &tensor),
                      is_output(p, role) ? NAN : known_input(k, role, &at));
    }
    t.args = problem_args(p, pointer);
    if (open && trial_expect(&t, trial_run(&t), DNL_OK))
        expect_known(k, &t, &t.live[output_role(p)]);
    trial_close(&t);
}

static void known_results(const struct known *k, dnl_isa isa)
{
    for (int channels_last = 0; channels_last < 2; channels_last++) {
        problem p = known_problem(k, channels_last, isa);
        check_known(k, &p, false);
        p.conv.algorithm = DNL_DIRECT;
        check_known(k, &p, false);
    }
}

/* ---- Limits of size -------------------------------------------------------------------------- */

/* The channels of NCHW, or the rows of NHWC, lie so far apart that the last is over 2^31 elements
 * from the first. */
static void huge_strides(const struct known *k, dnl_isa isa)
{
    if (!HAS_SPARSE_BUFFERS) {
        check_skip("it needs a sparse mapping of 32 GiB");
        return;
    }
    for (int channels_last = 0; channels_last < 2; channels_last++) {
        problem p = known_problem(k, channels_last, isa);
        for (int role = SRC; role <= DST; role += DST - SRC) {
            dnl_tensor *tensor = &p.tensor[role];
            int d = 1 + channels_last;
            *tensor = tensor_resolved(*tensor);
            tensor->strides[d] = ((int64_t)1 << 31) / or_one(tensor->shape[d] - 1) + 16;
        }
        check_known(k, &p, true);
    }
}

/* A long stride keeps it quick. Each window holds a value of its own, and the rest is zeros. */
static void over_two_billion_elements(dnl_isa isa)
{
    enum { CHANNELS = 3, SIDE = 30000, KERNEL = 3, STRIDE = 9999, STEPS = 4 };
    int8_t weights[CHANNELS * KERNEL * KERNEL];
    memset(weights, 1, sizeof weights);
    if (!HAS_SPARSE_BUFFERS) {
        check_skip("it needs a sparse mapping of 3 GiB");
        return;
    }
    for (int channels_last = 0; channels_last < 2; channels_last++) {
        dnl_tensor image = DNL_TENSOR(DNL_U8, 1, CHANNELS, SIDE, SIDE);
        image = channels_last ? dnl_channels_last(image) : tensor_resolved(image);
        const int64_t *step = image.strides;
        dnl_tensor windows =
            DNL_STRIDED(DNL_TENSOR(DNL_U8, STEPS, STEPS, CHANNELS, KERNEL, KERNEL),
                        STRIDE * step[2], STRIDE * step[3], step[1], step[2], step[3]);
        buffer src = buffer_of_zeros(dnl_tensor_bytes(image));
        for (cursor at = cursor_over(&windows); at.inside; cursor_step(&at))
            ref_store(DNL_U8, src.first, cursor_offset(&at, &windows),
                      (double)(at.index[0] * STEPS + at.index[1] + 1));

        int32_t dst[STEPS * STEPS] = {0};
        dnl_error error;
        dnl_conv_desc desc = {.src = image,
                              .weights = DNL_CONSTANT(weights, DNL_S8, 1, CHANNELS, KERNEL, KERNEL),
                              .stride = {STRIDE, STRIDE},
                              .options.max_isa = isa};
        dnl_op *op = dnl_conv(&desc, &error);
        bool right = CHECK_THAT(op, "%s", error.message) &&
                     CHECK(dnl_run(op, &(dnl_args){.src = src.first, .dst = dst}) == DNL_OK);
        for (int i = 0; i < COUNT(dst) && right; i++)
            right = CHECK_THAT(dst[i] == (i + 1) * COUNT(weights), "dst[%d] is %d", i, dst[i]);
        dnl_destroy(op);
        buffer_free(&src);
    }
}

/* Scratch goes by cache blocks and workers, not by the size of the image. */
static void scratch_for_a_4k_image(dnl_isa isa)
{
    enum { WORKERS = 4, MOST_A_WORKER = 4 << 20 };
    static const struct {
        dnl_type type;
        int groups, outputs, inputs, kernel, stride, dilation;
    } layers[] = {{DNL_F32, 1, 64, 64, 3, 1, 1},    {DNL_F32, 1, 3, 32, 3, 1, 1},
                  {DNL_F32, 1, 64, 3, 7, 2, 1},     {DNL_F32, 1, 64, 64, 1, 1, 1},
                  {DNL_F32, 96, 1, 1, 5, 1, 1},     {DNL_BF16, 1, 64, 64, 3, 2, 1},
                  {DNL_F32, 1, 256, 256, 3, 1, 36}, {DNL_F32, 1, 768, 3, 16, 16, 1}};
    for (int i = 0; i < 6 * COUNT(layers); i++) {
        int l = i / 6;
        recipe r = square_conv(layers[l].type, layers[l].type, layers[l].outputs, layers[l].inputs,
                               2160, layers[l].kernel);
        r.image[1] = 3840;
        r.pass = (dnl_pass)(i % 3);
        r.isa = isa;
        r.conv.groups = layers[l].groups;
        r.conv.dilation[0] = r.conv.dilation[1] = layers[l].dilation;
        r.conv.stride[0] = r.conv.stride[1] = layers[l].stride;
        problem p = plain_conv(&r, i % 2);
        p.options.executor = backwards_executor(WORKERS);
        p.options.caller_scratch = true;
        trial t;
        if (trial_open(&t, &p) && dnl_inspect(t.op).scratch_bytes > WORKERS * MOST_A_WORKER)
            trial_fail(&t, "it needs too much scratch");
        trial_close(&t);
    }
}

/* ---- Sizes that vary ------------------------------------------------------------------------- */

/* Every length of a causal, a strided and a transposed layer, in every pass. */
static void every_length(dnl_isa isa)
{
    static const conv_settings settings[] = {
        {.dilation = {2}, .padding_begin = {4}},
        {.stride = {3}, .padding = {1}, .dilation = {3}},
        {.stride = {2}, .padding = {3}, .output_padding = {1}, .transposed = true}};
    enum { LONGEST = 35 };
    for (int i = 0; i < 3 * COUNT(settings); i++) {
        recipe r = square_conv(DNL_F32, DNL_F32, random_int(1, 18), 3, LONGEST, 3);
        r.dimensions = 1;
        r.m = 2;
        r.pass = (dnl_pass)(i % 3);
        r.isa = isa;
        r.conv = settings[i / 3];
        problem p = plain_conv(&r, one_in(2));
        p.dynamic = true;
        trial t;
        bool right = trial_open(&t, &p);
        for (t.length = 0; t.length <= LONGEST && right; t.length++)
            right = trial_check_run(&t, 1 + t.length % 2);
        if (right) {
            trial_expect(&t, dnl_run_sized(t.op, &t.args, 1, LONGEST + 1), DNL_BAD_SIZE);
            trial_expect(&t, dnl_run_sized(t.op, &t.args, 1, -1), DNL_BAD_SIZE);
            trial_expect(&t, dnl_run_sized(t.op, &t.args, 3, 1), DNL_BAD_SIZE);
            trial_verify_untouched(&t);
        }
        trial_close(&t);
    }
}

/* ---- Pointers and plans ---------------------------------------------------------------------- */

static void in_place_is_refused(dnl_isa isa)
{
    for (int kernel = 1; kernel <= 3; kernel += 2) {
        recipe r = square_conv(DNL_F32, DNL_F32, 16, 16, 9, kernel);
        r.isa = isa;
        problem p = plain_conv(&r, true);
        trial t;
        if (trial_open(&t, &p)) {
            trial_prepare(&t, 0);
            t.args.src = t.args.dst;
            if (trial_expect(&t, trial_run(&t), DNL_ALIASED))
                trial_verify_untouched(&t);
        }
        trial_close(&t);
    }
}

static void pointwise_is_a_matmul(dnl_isa isa)
{
    for (int channels_last = 0; channels_last < 2; channels_last++) {
        recipe r = square_conv(DNL_F32, DNL_F32, 64, 48, 14, 1);
        r.isa = isa;
        problem p = plain_conv(&r, channels_last);
        trial t;
        if (trial_open(&t, &p) && strcmp(dnl_inspect(t.op).algorithm, "broadcast") != 0)
            trial_fail(&t, "it is not a matmul");
        trial_close(&t);
    }
}

/* An axis of size 0 may still have outputs, all of whose taps meet padding. */
static void empty_axis(dnl_isa isa)
{
    for (int axis = 0; axis < 3; axis++) {
        problem p = {.kind = CONV, .options.max_isa = isa};
        p.tensor[SRC] = DNL_TENSOR(DNL_F32, 1, 3, 4, 32, 32);
        p.tensor[WEIGHTS] = DNL_TENSOR(DNL_F32, 32, 3, 4, 4, 7);
        p.tensor[DST] = DNL_TENSOR(DNL_F32, 1, 32, 1, 15, 13);
        p.tensor[WEIGHTS].constant = true;
        p.conv = (conv_settings){.stride = {1, 2, 2}};
        p.conv.padding_end[axis] = p.tensor[SRC].shape[2 + axis];
        p.tensor[SRC].shape[2 + axis] = 0;
        check_problem(&p);
    }
}

/* Zero times infinity is NaN, so a corner tap spoils even the outputs for which it meets padding.
 * Once the weights are finite again, none of that may linger. */
static void padding_meets_infinity(dnl_isa isa)
{
    for (int i = 0; i < 8; i++) {
        recipe r = square_conv(DNL_F32, DNL_F32, 40, 36, 6, 7);
        r.conv.algorithm = DNL_DIRECT;
        r.m = 8;
        r.isa = isa;
        problem p = plain_conv(&r, i & 1);
        p.tensor[WEIGHTS].constant = i & 2;
        trial t;
        if (trial_open(&t, &p) && (strstr(dnl_inspect(t.op).algorithm, "trimmed") ||
                                   trial_fail(&t, "it is not trimmed"))) {
            trial_prepare(&t, 0);
            float *weights = t.before[WEIGHTS].first;
            weights[i & 4 ? tensor_elements(&t.tensor[WEIGHTS]) - 1 : 0] = INFINITY;
            trial_reload(&t, WEIGHTS);
            if (trial_expect(&t, trial_run(&t), DNL_OK))
                trial_verify(&t);
            fill(&p, WEIGHTS, &t.tensor[WEIGHTS], DNL_F32, weights);
            trial_reload(&t, WEIGHTS);
            trial_check_run(&t, 0);
        }
        trial_close(&t);
    }
}

static void gradient_with_few_outputs(dnl_isa isa)
{
    problem p = {.kind = CONV, .pass = DNL_BACKWARD_WEIGHTS, .options.max_isa = isa};
    p.conv = (conv_settings){.padding = {1, 1}};
    p.tensor[SRC] = dnl_channels_last(DNL_TENSOR(DNL_F32, 2, 64, 50, 50));
    p.tensor[WEIGHTS] = DNL_TENSOR(DNL_F32, 2, 64, 3, 3);
    p.tensor[DST] = dnl_channels_last(DNL_TENSOR(DNL_F32, 2, 2, 50, 50));
    trial t;
    if (trial_open(&t, &p) && strcmp(dnl_inspect(t.op).algorithm, "direct on inputs") != 0)
        trial_fail(&t, "the inputs are not in the lanes");
    trial_close(&t);
    check_problem(&p);
}

/* The phases differ in their taps, so the largest may be direct while another is Winograd's. Exact
 * data then shows whether the op owned up to it. */
static void phases_with_different_methods(dnl_isa isa)
{
    problem p = {.kind = CONV, .pass = DNL_BACKWARD_DATA, .options.max_isa = isa};
    p.conv = (conv_settings){.stride = {5, 1}, .padding = {2, 3}};
    p.tensor[SRC] = DNL_STRIDED(DNL_TENSOR(DNL_F32, 1, 63, 6, 24), 9072, 144, -24, 1);
    p.tensor[WEIGHTS] = DNL_TENSOR(DNL_F32, 64, 63, 3, 2);
    p.tensor[WEIGHTS].constant = true;
    p.tensor[DST] = dnl_channels_last(DNL_TENSOR(DNL_F32, 1, 64, 2, 29));
    check_problem(&p);
}

int main(int argc, char **argv)
{
    check_begin(argc, argv);
    check_isa_list list = check_isas();
    for (int level = 0; level < list.count; level++) {
        dnl_isa isa = list.isa[level];
        for (const struct known *k = knowns; k < knowns + COUNT(knowns); k++) {
            if (check_test("%s/%s", k->name, check_isa_word(isa)))
                known_results(k, isa);
            if (check_test("huge_strides/%s/%s", k->name, check_isa_word(isa)))
                huge_strides(k, isa);
        }
    }
    RUN_ON_EACH_ISA(over_two_billion_elements);
    RUN_ON_EACH_ISA(scratch_for_a_4k_image);
    RUN_ON_EACH_ISA(every_length);
    RUN_ON_EACH_ISA(in_place_is_refused);
    RUN_ON_EACH_ISA(pointwise_is_a_matmul);
    RUN_ON_EACH_ISA(empty_axis);
    RUN_ON_EACH_ISA(padding_meets_infinity);
    RUN_ON_EACH_ISA(gradient_with_few_outputs);
    RUN_ON_EACH_ISA(phases_with_different_methods);
    return check_end();
}
