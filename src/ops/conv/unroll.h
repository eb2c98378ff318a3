/* A convolution as one plain product, of the weights and a matrix that has a copy of src for each
 * tap:
 *
 *     matrix[input][tap][image][pixel] = src[image][input][pixel + tap]
 *
 * The product can then read live weights, or write their gradient, just where they are. That pays
 * for few pixels, and only then is the matrix small enough. With one tap and no padding, src is the
 * matrix already. */
#ifndef DNL_OPS_CONV_UNROLL_H
#define DNL_OPS_CONV_UNROLL_H

#include "patch_plan.h"

/* Strides, in bytes. */
typedef struct dnl_unrolled {
    int64_t image, pixel[DNL_AXES], input, tap[DNL_AXES];
} dnl_unrolled;

typedef struct dnl_unroller {
    dnl_conv_problem problem; /* each input is a group, so that a box can have some of them */
    dnl_conv_patch patch;     /* of one plane and one tap */
    dnl_unrolled matrix;
    int slot, workers;
    double cycles;
} dnl_unroller;

typedef struct dnl_unroll_job {
    const dnl_unroller *u;
    dnl_patch_job patches;
    char *matrix;
} dnl_unroll_job;

static void dnl_unroll_task(void *context, int64_t task, int worker)
{
    const dnl_unroll_job *job = (const dnl_unroll_job *)context;
    const dnl_conv_patch *patch = &job->u->patch;
    const dnl_conv_problem *p = &job->u->problem;
    const dnl_unrolled *matrix = &job->u->matrix;
    dnl_box box = {0, 0, 0, 0, task * patch->groups, 1, patch->rows, patch->width, 0};
    box.groups = dnl_min(patch->groups, p->groups - box.group);
    char *first = job->matrix + box.group * matrix->input;
    memset(first, 0, (size_t)(box.groups * matrix->input));
    (void)worker;

    for (box.image = 0; box.image < p->batch.size; box.image++) {
        for (box.z = 0; box.z < p->axis[DNL_Z].out; box.z++) {
            char *to = first + box.image * matrix->image + box.z * matrix->pixel[DNL_Z];
            for (int64_t tap = 0; tap < dnl_conv_taps(p); tap++, to += matrix->tap[DNL_X]) {
                dnl_reach reach[DNL_AXES];
                dnl_reach_of_fold(&job->patches, &box, tap, reach);
                dnl_copy_fold(&job->patches, &box, reach, patch->movers, to);
            }
        }
    }
}

static void dnl_run_unroller(const void *plan, const dnl_frame *frame)
{
    const dnl_unroller *u = (const dnl_unroller *)plan;
    dnl_unroll_job job = {
        u, dnl_start_patches(&u->patch, &u->problem, frame, u->problem.axis[DNL_X].in),
        frame->call.slot[u->slot]};
    dnl_spread(frame, u->workers, dnl_div_up(u->problem.groups, u->patch.groups), dnl_unroll_task,
               &job);
}

DNL_COLD static dnl_unrolled dnl_src_as_matrix(const dnl_conv_problem *p)
{
    dnl_unrolled matrix = {p->batch.stride[DNL_SLOT_A], {0}, p->src_channel, {0}};
    for (int i = 0; i < DNL_AXES; i++)
        matrix.pixel[i] = p->axis[i].src_stride;
    return matrix;
}

/* Returns false if the problem does not suit, or its matrix would have more than `most_bytes`. */
DNL_COLD static bool dnl_plan_unroller(const dnl_setup *s, const dnl_conv_problem *p,
                                       int64_t most_bytes, dnl_unroller *u)
{
    const dnl_axis *axis = p->axis;
    int64_t size = dnl_type_size(p->src_type), taps = dnl_conv_taps(p);
    int64_t planes = p->batch.size * axis[DNL_Z].out,
            line = size * planes * axis[DNL_Y].out * axis[DNL_X].out;
    double bytes = (double)line * (double)taps * (double)p->inputs;
    if (p->groups > 1 || p->batch.dynamic || dnl_is_integer(p->src_type) || bytes == 0 ||
        bytes > (double)most_bytes)
        return false;

    DNL_CLEAR(*u);
    dnl_unrolled *matrix = &u->matrix;
    matrix->image = size;
    matrix->input = line % DNL_CACHE_LINE ? line : dnl_odd_lines(line);
    for (int i = DNL_X; i >= 0; i--) {
        matrix->pixel[i] = matrix->image;
        matrix->image *= axis[i].out;
        matrix->tap[i] = matrix->input;
        matrix->input *= axis[i].taps;
    }

    u->problem = *p;
    u->problem.groups = p->inputs;
    u->problem.inputs = 1;
    dnl_conv_patch *patch = &u->patch;
    patch->type = p->src_type;
    patch->folded[DNL_Z] = patch->folded[DNL_Y] = patch->folded[DNL_X] = true;
    patch->rows = axis[DNL_Y].out;
    patch->width = axis[DNL_X].out;
    /* Whole vectors of inputs move fastest, unless each input is a long plane. */
    int64_t l2 = s->backend->cpu->l2_bytes;
    bool long_planes = p->src_channel != size && 16 * matrix->input > l2 / 2;
    patch->groups = dnl_even_block(p->inputs, l2 / 8 / matrix->input, long_planes ? 1 : 16);
    patch->channel = matrix->input;
    memcpy(patch->element, matrix->pixel, sizeof patch->element);
    u->cycles = (double)planes * (double)p->inputs / (double)patch->groups *
                dnl_patch_cycles(s->backend, patch, &u->problem);
    if (bytes > (double)l2 / 2)
        u->cycles += dnl_stream_cycles(s->backend->cpu, bytes);
    return true;
}

/* What the other methods spend on moving live weights, or their gradient, to or from an order of
 * their own. */
static double dnl_reordering_cycles(const dnl_cpu *cpu, const dnl_conv_problem *p)
{
    const double in_cache = 0.6, from_memory = 2; /* for each weight */
    double weights = (double)(p->inputs * p->outputs) * (double)dnl_conv_taps(p);
    return weights * (4 * weights < (double)cpu->l2_bytes / 2 ? in_cache : from_memory);
}

/* Adds the stage, and returns the matrix's slot. */
DNL_COLD static int dnl_add_unroller(dnl_setup *s, const dnl_unroller *plan)
{
    int slot = dnl_add_intermediate(s, plan->problem.groups * plan->matrix.input, false);
    s->operands[slot].tensor.type = plan->patch.type;
    dnl_unroller *u = (dnl_unroller *)dnl_keep(s, sizeof *u);
    if (u) {
        *u = *plan;
        u->slot = slot;
        u->workers = dnl_workers_for(u->cycles, s->workers);
        dnl_build_patch(s, &u->patch, &u->problem, false);
        dnl_add_stage(s, dnl_run_unroller, u, DNL_NO_SLOT, 0);
    }
    return slot;
}

#endif
