/* Builds and runs oneDNN's jobs. */
#include "onednn.h"

#include <stdlib.h>
#include <string.h>

static const dnnl_data_type_t types[] = {[DNL_F32] = dnnl_f32,         [DNL_BF16] = dnnl_bf16,
                                         [DNL_F16] = dnnl_f16,         [DNL_F8_E4M3] = dnnl_f8_e4m3,
                                         [DNL_F8_E5M2] = dnnl_f8_e5m2, [DNL_S32] = dnnl_s32,
                                         [DNL_S8] = dnnl_s8,           [DNL_U8] = dnnl_u8};

typedef struct eltwise {
    dnnl_alg_kind_t algorithm;
    float alpha, beta;
} eltwise;

static eltwise find_eltwise(const dnl_post *post)
{
    const eltwise table[DNL_SUM + 1] = {
        [DNL_RELU] = {dnnl_eltwise_relu, 0, 0},
        [DNL_GELU] = {dnnl_eltwise_gelu_erf, 0, 0},
        [DNL_GELU_TANH] = {dnnl_eltwise_gelu_tanh, 0, 0},
        [DNL_TANH] = {dnnl_eltwise_tanh, 0, 0},
        [DNL_SIGMOID] = {dnnl_eltwise_logistic, 0, 0},
        [DNL_SWISH] = {dnnl_eltwise_swish, 1, 0},
        [DNL_HARDSWISH] = {dnnl_eltwise_hardswish, 1.0f / 6, 0.5f},
        [DNL_HARDSIGMOID] = {dnnl_eltwise_hardsigmoid, 1.0f / 6, 0.5f},
        [DNL_MISH] = {dnnl_eltwise_mish, 0, 0},
        [DNL_SOFTPLUS] = {dnnl_eltwise_soft_relu, 1, 0},
        [DNL_ABS] = {dnnl_eltwise_abs, 0, 0},
        [DNL_SQUARE] = {dnnl_eltwise_square, 0, 0},
        [DNL_SQRT] = {dnnl_eltwise_sqrt, 0, 0},
        [DNL_EXP] = {dnnl_eltwise_exp, 0, 0},
        [DNL_LOG] = {dnnl_eltwise_log, 0, 0},
        [DNL_ROUND] = {dnnl_eltwise_round, 0, 0},
        [DNL_LEAKY_RELU] = {dnnl_eltwise_relu, post->alpha, 0},
        [DNL_ELU] = {dnnl_eltwise_elu, post->alpha, 0},
        [DNL_CLIP] = {dnnl_eltwise_clip, post->alpha, post->beta},
        [DNL_LINEAR] = {dnnl_eltwise_linear, post->alpha, post->beta},
        [DNL_POW] = {dnnl_eltwise_pow, 1, post->alpha},
    };
    return table[post->kind];
}

bool attempt(job *j, dnnl_status_t status)
{
    j->failed |= status != dnnl_success;
    return !j->failed;
}

job *create_job(void)
{
    job *j = allocate(sizeof *j);
    attempt(j, dnnl_stream_create(&j->stream, onednn_engine, dnnl_stream_default_flags));
    attempt(j, dnnl_primitive_attr_create(&j->attributes));
    attempt(j, dnnl_primitive_attr_set_scratchpad_mode(j->attributes, dnnl_scratchpad_mode_user));
    return j;
}

void destroy_job(void *state)
{
    job *j = state;
    for (int i = 0; i < j->memory_count; i++)
        dnnl_memory_destroy(j->memories[i]);
    for (int i = 0; i < j->layout_count; i++)
        dnnl_memory_desc_destroy(j->layouts[i]);
    for (int i = 0; i < MOST_REORDERS; i++) {
        dnnl_primitive_destroy(j->before[i].primitive);
        dnnl_primitive_destroy(j->after[i].primitive);
    }
    dnnl_primitive_destroy(j->main.primitive);
    dnnl_primitive_desc_destroy(j->plan);
    dnnl_primitive_attr_destroy(j->attributes);
    dnnl_stream_destroy(j->stream);
    for (int i = 0; i < j->buffer_count; i++)
        free(j->buffers[i]);
    if (j->forward)
        destroy_job(j->forward);
    free(j);
}

/* With OpenMP a primitive has finished when this returns, so there is no wait for the stream. */
static inline dnnl_status_t run_step(const job *j, const step *s)
{
    return dnnl_primitive_execute(s->primitive, j->stream, s->argument_count, s->arguments);
}

void run_job(void *state, int64_t calls)
{
    const job *j = state;
    while (calls--) {
        for (int i = 0; i < j->sum_count; i++)
            memset(j->sums[i].data, 0, j->sums[i].bytes);
        for (int i = 0; i < j->before_count; i++)
            run_step(j, &j->before[i]);
        run_step(j, &j->main);
        for (int i = 0; i < j->after_count; i++)
            run_step(j, &j->after[i]);
    }
}

/* With no tag, the layout is the tensor's own. */
dnnl_memory_desc_t tagged_layout(job *j, const tensor *t, dnnl_format_tag_t tag)
{
    if (!t->data)
        return NULL;
    dnnl_dims_t dims = {0}, strides = {0};
    memcpy(dims, t->shape, sizeof t->shape);
    memcpy(strides, t->strides, sizeof t->strides);
    dnnl_memory_desc_t *made = &j->layouts[j->layout_count++];
    dnnl_data_type_t type = types[t->type];
    attempt(j, tag ? dnnl_memory_desc_create_with_tag(made, t->rank, dims, type, tag)
                   : dnnl_memory_desc_create_with_strides(made, t->rank, dims, type, strides));
    return *made;
}

dnnl_memory_desc_t plain_layout(job *j, const tensor *t)
{
    return tagged_layout(j, t, dnnl_format_tag_undef);
}

static const_dnnl_memory_desc_t chosen_layout(const job *j, int argument)
{
    return dnnl_primitive_desc_query_md(j->plan, dnnl_query_exec_arg_md, argument);
}

static dnnl_memory_t make_memory(job *j, const_dnnl_memory_desc_t layout, void *data)
{
    dnnl_memory_t *made = &j->memories[j->memory_count++];
    if (!j->failed)
        attempt(j, dnnl_memory_create(made, layout, onednn_engine, data));
    return *made;
}

static dnnl_memory_t wrap(job *j, const tensor *t)
{
    return make_memory(j, plain_layout(j, t), t->data);
}

static void add_argument(step *s, int argument, dnnl_memory_t memory)
{
    s->arguments[s->argument_count++] = (dnnl_exec_arg_t){argument, memory};
}

void fuse(job *j, const problem *p, const tensor *scale, int mask)
{
    if (scale->data) {
        dnnl_fpmath_mode_t mode =
            p->type == DNL_BF16 ? dnnl_fpmath_mode_bf16 : dnnl_fpmath_mode_strict;
        attempt(j, dnnl_primitive_attr_set_fpmath_mode_v2(j->attributes, mode, true));
        attempt(j, dnnl_primitive_attr_set_scales_mask(j->attributes, DNNL_ARG_WEIGHTS, mask));
        add_argument(&j->main, DNNL_ARG_ATTR_SCALES | DNNL_ARG_WEIGHTS, wrap(j, scale));
    }
    if (p->post.kind != DNL_NO_POST) {
        eltwise e = find_eltwise(&p->post);
        dnnl_post_ops_t chain = NULL;
        attempt(j, dnnl_post_ops_create(&chain));
        attempt(j, dnnl_post_ops_append_eltwise(chain, e.algorithm, e.alpha, e.beta));
        attempt(j, dnnl_primitive_attr_set_post_ops(j->attributes, chain));
        dnnl_post_ops_destroy(chain);
    }
}

static bool is_named(const step *s, const char *part)
{
    const_dnnl_primitive_desc_t plan = NULL;
    const char *name = "";
    dnnl_primitive_get_primitive_desc(s->primitive, &plan);
    dnnl_primitive_desc_query(plan, dnnl_query_impl_info_str, 0, &name);
    return strstr(name, part) != NULL;
}

/* With a stride and few channels, its 1x1 kernels for the weights' gradient write past the scratch
 * that they ask for, by up to a whole vector for each element. The rest is never touched. */
static void bind_roomy_scratch(job *j)
{
    enum { PAGE = 4096, LANES = 16 };
    const_dnnl_memory_desc_t layout = chosen_layout(j, DNNL_ARG_SCRATCHPAD);
    size_t pages = LANES * (dnnl_memory_desc_get_size(layout) / PAGE + 1);
    void *room = j->buffers[j->buffer_count++] = aligned_alloc(PAGE, pages * PAGE);
    j->failed |= !room;
    add_argument(&j->main, DNNL_ARG_SCRATCHPAD, make_memory(j, layout, room));
}

bool accept_plan(job *j, dnnl_status_t status)
{
    if (!attempt(j, status) || !attempt(j, dnnl_primitive_create(&j->main.primitive, j->plan)))
        return false;
    if (is_named(&j->main, "1x1"))
        bind_roomy_scratch(j);
    else
        bind_new(j, DNNL_ARG_SCRATCHPAD);
    return !j->failed;
}

static bool make_reorder(job *j, step *s, dnnl_memory_t from, dnnl_memory_t to)
{
    const_dnnl_memory_desc_t from_layout = NULL, to_layout = NULL;
    dnnl_primitive_desc_t plan = NULL;
    add_argument(s, DNNL_ARG_FROM, from);
    add_argument(s, DNNL_ARG_TO, to);
    if (attempt(j, dnnl_memory_get_memory_desc(from, &from_layout)) &&
        attempt(j, dnnl_memory_get_memory_desc(to, &to_layout)) &&
        attempt(j, dnnl_reorder_primitive_desc_create(&plan, from_layout, onednn_engine, to_layout,
                                                      onednn_engine, NULL)))
        attempt(j, dnnl_primitive_create(&s->primitive, plan));
    dnnl_primitive_desc_destroy(plan);
    return !j->failed;
}

static void join(job *j, purpose use, dnnl_memory_t given, dnnl_memory_t copy)
{
    if (use == OUTPUT) {
        make_reorder(j, &j->after[j->after_count++], copy, given);
    } else if (use == LIVE) {
        make_reorder(j, &j->before[j->before_count++], given, copy);
    } else {
        step once = {.primitive = NULL};
        if (make_reorder(j, &once, given, copy))
            attempt(j, run_step(j, &once));
        dnnl_primitive_destroy(once.primitive);
    }
}

void mirror(job *j, const tensor *given, const tensor *copy)
{
    join(j, given->purpose, wrap(j, given), wrap(j, copy));
}

static dnnl_memory_t find_argument(const job *j, int argument)
{
    for (int i = 0; i < j->main.argument_count; i++)
        if (j->main.arguments[i].arg == argument)
            return j->main.arguments[i].memory;
    return NULL;
}

void bind(job *j, int argument, const tensor *t)
{
    if (!t->data || j->failed)
        return;
    if (dnnl_memory_desc_equal(plain_layout(j, t), chosen_layout(j, argument))) {
        add_argument(&j->main, argument, wrap(j, t));
    } else {
        bind_new(j, argument);
        join(j, t->purpose, wrap(j, t), find_argument(j, argument));
    }
}

void bind_new(job *j, int argument)
{
    const_dnnl_memory_desc_t layout = chosen_layout(j, argument);
    if (dnnl_memory_desc_get_size(layout) > 0)
        add_argument(&j->main, argument, make_memory(j, layout, DNNL_MEMORY_ALLOCATE));
}

void bind_as_forward(job *j, int argument)
{
    dnnl_memory_t memory = find_argument(j->forward, argument);
    if (memory)
        add_argument(&j->main, argument, memory);
}

void clear_at_each_call(job *j, int argument)
{
    attempt(j,
            dnnl_memory_get_data_handle(find_argument(j, argument), &j->sums[j->sum_count].data));
    j->sums[j->sum_count++].bytes = dnnl_memory_desc_get_size(chosen_layout(j, argument));
}

void *own_buffer(job *j, size_t bytes)
{
    return j->buffers[j->buffer_count++] = allocate(bytes);
}

bool plan_eltwise(job *j, const tensor *src, const tensor *dst, const dnl_post *post)
{
    eltwise e = find_eltwise(post);
    dnnl_status_t status = dnnl_eltwise_forward_primitive_desc_create(
        &j->plan, onednn_engine, dnnl_forward_inference, e.algorithm, plain_layout(j, src),
        plain_layout(j, dst), e.alpha, e.beta, j->attributes);
    return accept_plan(j, status) &&
           bind_layer(j, DNL_FORWARD, &(layer_tensors){.src = *src, .dst = *dst});
}

bool plan_reorder(job *j, const tensor *src, const tensor *dst)
{
    return make_reorder(j, &j->main, wrap(j, src), wrap(j, dst)) &&
           !is_named(&j->main, "simple:any");
}

bool bind_layer(job *j, dnl_pass pass, const layer_tensors *t)
{
    if (is_named(&j->main, "ref"))
        return false;
    bind(j, pass == DNL_BACKWARD_DATA ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, &t->src);
    bind(j, pass == DNL_FORWARD ? DNNL_ARG_DST : DNNL_ARG_DIFF_DST, &t->dst);
    bool learns = pass == DNL_BACKWARD_WEIGHTS;
    bind(j, learns ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS, &t->weights);
    bind(j, learns ? DNNL_ARG_DIFF_BIAS : DNNL_ARG_BIAS, &t->bias);
    return true;
}
