/* What an op is once it has been created: a table of operands, and a list of stages.
 *
 * Each operand has a slot, whose address comes from the run's arguments, from the op's own memory
 * or from scratch. A stage is a contraction or a map over some of the slots. Most ops have one
 * stage that runs, and one for each constant, which packs it at creation and at dnl_update. */
#ifndef DNL_OPS_OP_H
#define DNL_OPS_OP_H

#include "../base/tensor.h"
#include "../kernel/kernel.h"
#include "../platform/pages.h"
#include "../platform/parallel.h"

enum {
    DNL_NO_SLOT = -1,
    DNL_SLOT_NEW = DNL_SLOT_A, /* while a constant is packed: the user's copy of it */
    DNL_NO_FIELD = -1,
    DNL_NOT_DYNAMIC = -1,
    DNL_QUANTIZATION_FIELDS = 6 /* of dnl_args, in a row from src_scale */
};

#define DNL_FIELD(name) ((int)offsetof(dnl_args, name))
#define DNL_QUANTIZATION_FIELD(i) (DNL_FIELD(src_scale) + (i) * (int)sizeof(void *))
#define DNL_RNN_FIELD(name) ((int)(sizeof(dnl_args) + offsetof(dnl_rnn_args, name)))

typedef enum dnl_origin {
    DNL_FROM_ARGS,   /* the field must be set */
    DNL_FROM_OP,     /* the field, if there is one, must not be */
    DNL_FROM_EITHER, /* an empty tensor: the field does not matter */
    DNL_FROM_SCRATCH
} dnl_origin;

typedef struct dnl_binding {
    dnl_origin origin;
    int field;     /* its offset in dnl_args, followed by dnl_rnn_args */
    bool optional; /* DNL_FROM_ARGS only: the field may be null after all */
    char *memory;
    int64_t scratch_offset;
} dnl_binding;

/* An output and another operand that must not meet. They do if the distance from the one's address
 * to the other's, plus `before`, is below `span`. */
typedef struct dnl_conflict {
    int output, other;
    bool may_coincide; /* they have one layout, and each element is read before it is written */
    uintptr_t before, span;
} dnl_conflict;

/* Where an operand lies around its address. */
typedef struct dnl_footprint {
    dnl_extent extent;
    dnl_tensor tensor;
} dnl_footprint;

/* What one run hands to its stages. */
typedef struct dnl_frame {
    dnl_call call;         /* its slots are the operands' addresses */
    int64_t batch, length; /* of a dynamic op */
    char *scratch;
    const dnl_executor *executor;
} dnl_frame;

/* Which of the op's slots a stage reads and writes. Its epilogue finds the others as they are. */
typedef struct dnl_route {
    int a, b, dst;
    int slots;    /* how many the epilogue may look at */
    int constant; /* the slot whose update runs the stage, or DNL_NO_SLOT if every run does */
} dnl_route;

/* A stage that is one kernel call. */
typedef struct dnl_single_call {
    const dnl_kernel *kernel;
    dnl_route route;
    int64_t rows, dynamic_rows; /* the second is for each unit of the batch */
} dnl_single_call;

typedef struct dnl_stage {
    struct dnl_stage *next;
    void (*run)(const void *plan, const dnl_frame *frame);
    const void *plan;
    int constant;  /* as in dnl_route */
    char *scratch; /* a constant's stage has its own, since an update brings none */
} dnl_stage;

struct dnl_op {
    /* What a small run reads comes first. */
    int slots, conflict_count;
    unsigned undeclared; /* a bit for each of dnl_args' scales and zero points that a run refuses */
    int64_t max_batch, max_length;
    int64_t min_length; /* any less makes no output */
    int64_t scratch_bytes;
    const struct dnl_brgemm_plan *brgemm; /* null in other ops */
    dnl_single_call shortcut;             /* if that is all that a run does, */
    dnl_single_call sequel;               /* but for this, which writes another slot */
    dnl_conflict *conflicts;
    dnl_binding bindings[DNL_MAX_SLOTS];

    dnl_stage *stages;
    int64_t operand_scratch;   /* operands that live in scratch come first, then the stages' room */
    char *scratch;             /* null if the caller brings it */
    dnl_footprint *footprints; /* one for each slot, if the op takes scratch or a workspace */
    dnl_atomic busy;
    dnl_executor executor;
    /* The op's own checks of a run, or null. */
    dnl_status (*admit)(const dnl_op *op, const dnl_args *args, const dnl_frame *frame);
    dnl_op *part; /* another op that this one runs and owns */

    const char *name;
    const char *fallback; /* why generated code is not used, or null */
    dnl_info info;
    dnl_pages pages;
    dnl_arena arena;
};

/* The cycles of work that make another thread worth waking. */
static const double dnl_cycles_a_worker = 12000;

/* What a lane program's step takes on a vector, on average: many are constants or fold away. */
static const double dnl_cycles_a_lane_step = 0.3;

static inline int dnl_workers_for(double cycles, int available)
{
    double wanted = cycles / dnl_cycles_a_worker;
    return wanted >= available ? available : (int)dnl_max((int64_t)wanted, 1);
}

/* dnl_parallel_for on a run's executor, for any number of tasks. */
static inline void dnl_spread(const dnl_frame *frame, int workers, int64_t tasks, dnl_task *task,
                              void *context)
{
    dnl_parallel_for(frame->executor, tasks > INT32_MAX ? 1 : (int)dnl_min(workers, tasks), tasks,
                     task, context);
}

#endif
