/* A recurrent layer as its descriptor gives it: checks, sizes, and a slot for each tensor. */
#ifndef DNL_OPS_RNN_LAYER_H
#define DNL_OPS_RNN_LAYER_H

#include "../backward.h"

typedef enum dnl_rnn_parameter {
    DNL_RNN_WEIGHTS,
    DNL_RNN_RECURRENT,
    DNL_RNN_PROJECTION,
    DNL_RNN_PEEPHOLES, /* the backward pass reads nothing after these */
    DNL_RNN_BIAS,
    DNL_RNN_RECURRENT_BIAS, /* and nothing after this has a gradient */
    DNL_RNN_SCALES,         /* one for each matrix, in their order */
    DNL_RNN_PARAMETERS = DNL_RNN_SCALES + 3
} dnl_rnn_parameter;

static const struct {
    const char *name;
    size_t place; /* in the descriptor */
    int field, gradient;
} dnl_rnn_parameters[DNL_RNN_PARAMETERS] = {
    {"weights", offsetof(dnl_rnn_desc, weights), DNL_FIELD(weights), DNL_FIELD(diff_weights)},
    {"recurrent_weights", offsetof(dnl_rnn_desc, recurrent_weights),
     DNL_RNN_FIELD(recurrent_weights), DNL_RNN_FIELD(diff_recurrent_weights)},
    {"projection", offsetof(dnl_rnn_desc, projection), DNL_RNN_FIELD(projection),
     DNL_RNN_FIELD(diff_projection)},
    {"peepholes", offsetof(dnl_rnn_desc, peepholes), DNL_RNN_FIELD(peepholes),
     DNL_RNN_FIELD(diff_peepholes)},
    {"bias", offsetof(dnl_rnn_desc, bias), DNL_FIELD(bias), DNL_FIELD(diff_bias)},
    {"recurrent_bias", offsetof(dnl_rnn_desc, recurrent_bias), DNL_RNN_FIELD(recurrent_bias),
     DNL_RNN_FIELD(diff_recurrent_bias)},
    {"weights_scale", offsetof(dnl_rnn_desc, weights_scale), DNL_FIELD(weights_scale), 0},
    {"recurrent_scale", offsetof(dnl_rnn_desc, recurrent_scale), DNL_RNN_FIELD(recurrent_scale), 0},
    {"projection_scale", offsetof(dnl_rnn_desc, projection_scale), DNL_RNN_FIELD(projection_scale),
     0},
};

typedef struct dnl_rnn_layer {
    dnl_cell cell;
    dnl_direction direction;
    dnl_gate_order gate_order;
    bool reset_first, has_peepholes, has_projection;
    bool backward, training; /* the first implies the second */
    bool dynamic;
    dnl_type type; /* of src */
    int directions, gates;
    int64_t steps, batch, inputs, hidden, width;

    /* Slots, or 0. The backward pass reads diff_dst and writes diff_src, and the states that it
     * takes and gives are gradients too. */
    int read, parameter[DNL_RNN_PARAMETERS], gradient[DNL_RNN_SCALES];
    int taken[2], given[2]; /* hidden, then cell */
    int lengths, workspace;
} dnl_rnn_layer;

/* The rows of R that multiply h. With the reset first, the candidate's multiply r h instead. */
static inline int64_t dnl_rows_on_hidden(const dnl_rnn_layer *l)
{
    return (l->reset_first ? 2 : l->gates) * l->hidden;
}

static inline const dnl_tensor *dnl_rnn_tensor(const dnl_rnn_desc *desc, int parameter)
{
    return (const dnl_tensor *)(const void *)((const char *)desc +
                                              dnl_rnn_parameters[parameter].place);
}

/* ---- Checks ---------------------------------------------------------------------------------- */

DNL_COLD static bool dnl_check_rnn_kind(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    if (!DNL_CHECK_ENUM(d->pass, "pass", DNL_BACKWARD, s->error) ||
        !DNL_CHECK_ENUM(d->cell, "cell", DNL_CELL_SIGMOID, s->error) ||
        !DNL_CHECK_ENUM(d->direction, "direction", DNL_BOTH_SUMMED, s->error) ||
        !DNL_CHECK_ENUM(d->gate_order, "gate_order", DNL_GATES_ONNX, s->error))
        return false;
    l->cell = d->cell;
    l->direction = d->direction;
    l->gate_order = d->gate_order;
    l->reset_first = d->reset_first;
    l->has_peepholes = dnl_is_given(&d->peepholes);
    l->has_projection = dnl_is_given(&d->projection);
    l->backward = d->pass == DNL_BACKWARD;
    l->training = d->training || l->backward;
    l->dynamic = d->dynamic;
    l->directions = d->direction >= DNL_BOTH_CONCATENATED ? 2 : 1;
    l->gates = d->cell == DNL_CELL_LSTM ? 4 : d->cell == DNL_CELL_GRU ? 3 : 1;

    if (d->pass != DNL_FORWARD && !l->backward)
        return DNL_REFUSE(s,
                          "pass must be DNL_FORWARD or DNL_BACKWARD, which finds every gradient");
    if (d->reset_first && d->cell != DNL_CELL_GRU)
        return DNL_REFUSE(s, "reset_first is only for a GRU");
    if ((l->has_peepholes || l->has_projection) && d->cell != DNL_CELL_LSTM)
        return DNL_REFUSE(s, "%s is only for an LSTM",
                          l->has_peepholes ? "peepholes" : "projection");
    return true;
}

static bool dnl_check_real(dnl_setup *s, const dnl_tensor *tensor, const char *name)
{
    return !dnl_is_integer(tensor->type) ||
           DNL_REFUSE(s, "%s has type %s, but must be a floating-point type", name,
                      dnl_type_name(tensor->type));
}

/* Reads the sizes from src and the recurrent weights. */
DNL_COLD static bool dnl_check_rnn_sizes(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    const dnl_tensor *src = &d->src, *r = &d->recurrent_weights;
    if (!dnl_check_tensor(src, "src", s->error) || !dnl_check_real(s, src, "src") ||
        !dnl_check_tensor(r, "recurrent_weights", s->error))
        return false;
    if (src->rank != 3 || src->shape[2] == 0)
        return DNL_REFUSE(s,
                          "src has shape %s, but must be [steps, batch, inputs], with inputs > 0",
                          dnl_shape_text(src).text);
    /* Keras keeps its matrices this way round. No other size could be trusted. */
    if (r->rank >= 2 && l->gates > 1 && !l->has_projection && dnl_elements(r) > 0 &&
        r->shape[r->rank - 1] == l->gates * r->shape[r->rank - 2]) {
        dnl_tensor turned = dnl_transposed(*r);
        return DNL_REFUSE(s,
                          "recurrent_weights has shape %s, but must be %s; give matrices that have "
                          "their gates in the columns through dnl_transposed",
                          dnl_shape_text(r).text, dnl_shape_text(&turned).text);
    }
    if (r->rank < 2 || dnl_elements(r) == 0 || r->shape[r->rank - 2] % l->gates != 0)
        return DNL_REFUSE(s, "recurrent_weights has shape %s, but needs %d * hidden rows",
                          dnl_shape_text(r).text, l->gates);
    l->type = src->type;
    l->steps = src->shape[0];
    l->batch = src->shape[1];
    l->inputs = src->shape[2];
    l->hidden = r->shape[r->rank - 2] / l->gates;
    l->width = l->has_projection ? r->shape[r->rank - 1] : l->hidden;
    return true;
}

/* A parameter's shape. It leaves out a single direction unless `given` has it. */
DNL_COLD static dnl_tensor dnl_rnn_shape(const dnl_rnn_layer *l, int parameter,
                                         const dnl_tensor *given)
{
    int64_t rows = l->gates * l->hidden;
    int64_t sizes[DNL_RNN_PARAMETERS][2] = {
        {rows, l->inputs},  {rows, l->width}, {l->width, l->hidden}, /* the matrices */
        {3 * l->hidden, 0}, {rows, 0},        {rows, 0},             /* peepholes and biases */
        {rows, 0},          {rows, 0},        {l->width, 0}};        /* scales */
    int rank = parameter <= DNL_RNN_PROJECTION ? 2 : 1;
    int lead = l->directions > 1 || given->rank > rank;
    dnl_tensor shape = DNL_TENSOR(DNL_F32, l->directions);
    memcpy(shape.shape + lead, sizes[parameter], sizeof sizes[parameter]);
    shape.rank = rank + lead;
    return shape;
}

DNL_COLD static bool dnl_check_rnn_parameter(dnl_setup *s, const dnl_rnn_desc *d,
                                             const dnl_rnn_layer *l, int parameter)
{
    const dnl_tensor *tensor = dnl_rnn_tensor(d, parameter);
    const char *name = dnl_rnn_parameters[parameter].name;
    bool is_scale = parameter >= DNL_RNN_SCALES;
    if (parameter > DNL_RNN_RECURRENT && !dnl_is_given(tensor))
        return true;
    if (!dnl_check_tensor(tensor, name, s->error))
        return false;
    if (is_scale && l->training)
        return DNL_REFUSE(s, "%s is only for inference", name);
    if (parameter == DNL_RNN_SCALES + DNL_RNN_PROJECTION && !l->has_projection)
        return DNL_REFUSE(s, "projection_scale needs a projection");

    dnl_tensor shape = dnl_rnn_shape(l, parameter, tensor);
    if (is_scale ? !dnl_broadcasts_to(tensor, &shape) : !dnl_same_shape(tensor, &shape))
        return DNL_REFUSE(s, "%s has shape %s, but must %s %s%s", name, dnl_shape_text(tensor).text,
                          is_scale ? "broadcast to" : "be", dnl_shape_text(&shape).text,
                          parameter == DNL_RNN_RECURRENT ? " for this `cell` and `direction`" : "");
    if (is_scale && tensor->type != DNL_F32)
        return DNL_REFUSE(s, "%s has type %s, but must be f32", name, dnl_type_name(tensor->type));
    bool compressed = parameter <= DNL_RNN_PROJECTION && dnl_is_int8(tensor->type) && !l->training;
    return compressed || dnl_check_real(s, tensor, name);
}

/* ---- Slots ----------------------------------------------------------------------------------- */

/* A tensor that is read where it lies, or from a plain copy if it is constant. */
DNL_COLD static int dnl_add_unpacked(dnl_setup *s, const dnl_tensor *tensor, int field)
{
    int slot = dnl_add_tensor(s, tensor, field);
    if (dnl_is_constant(s, slot))
        dnl_copy_constant(s, slot);
    return slot;
}

DNL_COLD static int dnl_add_optional(dnl_setup *s, dnl_tensor tensor, int field, bool output)
{
    int slot = dnl_add_tensor(s, &tensor, field);
    s->op->bindings[slot].optional = true;
    s->operands[slot].output = output;
    return slot;
}

DNL_COLD static void dnl_add_rnn_states(dnl_setup *s, dnl_rnn_layer *l)
{
    /* [backward][hidden or cell][taken or given] */
    static const int fields[2][2][2] = {
        {{DNL_RNN_FIELD(hidden_in), DNL_RNN_FIELD(hidden_out)},
         {DNL_RNN_FIELD(cell_in), DNL_RNN_FIELD(cell_out)}},
        {{DNL_RNN_FIELD(diff_hidden_out), DNL_RNN_FIELD(diff_hidden_in)},
         {DNL_RNN_FIELD(diff_cell_out), DNL_RNN_FIELD(diff_cell_in)}}};
    for (int i = 0; i < (l->cell == DNL_CELL_LSTM ? 2 : 1); i++) {
        dnl_tensor state = DNL_TENSOR(DNL_F32, l->directions * l->batch, i ? l->hidden : l->width);
        l->taken[i] = dnl_add_optional(s, state, fields[l->backward][i][0], false);
        l->given[i] = dnl_add_optional(s, state, fields[l->backward][i][1], true);
        s->operands[l->taken[i]].elementwise = true;
    }
    l->lengths = dnl_add_optional(s, DNL_TENSOR(DNL_S32, l->batch), DNL_RNN_FIELD(lengths), false);
}

DNL_COLD static bool dnl_add_rnn_parameter(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l,
                                           int i)
{
    const dnl_tensor *tensor = dnl_rnn_tensor(d, i);
    int field = dnl_rnn_parameters[i].field, gradient = dnl_rnn_parameters[i].gradient;
    if (l->backward && i >= DNL_RNN_SCALES)
        return true;
    if (!dnl_is_given(tensor)) {
        dnl_add_absent(s, l->backward ? gradient : field);
        return true;
    }
    if (i <= DNL_RNN_PROJECTION)
        l->parameter[i] = dnl_add_tensor(s, tensor, field);
    else if (i == DNL_RNN_PEEPHOLES || !l->backward)
        l->parameter[i] = dnl_add_unpacked(s, tensor, field);
    if (!l->backward)
        return true;
    if (!dnl_add_written(s, tensor, dnl_rnn_parameters[i].name, gradient, &l->gradient[i]))
        return false;
    s->op->bindings[l->gradient[i]].optional = true;
    return true;
}

/* Fills in all of `l` but the workspace. What the pass writes for each step is DNL_SLOT_DST. */
DNL_COLD static bool dnl_add_rnn_layer(dnl_setup *s, const dnl_rnn_desc *d, dnl_rnn_layer *l)
{
    if (!dnl_check_rnn_kind(s, d, l) || !dnl_check_rnn_sizes(s, d, l))
        return false;
    for (int i = 0; i < DNL_RNN_PARAMETERS; i++)
        if (!dnl_check_rnn_parameter(s, d, l, i))
            return false;
    int64_t outputs = l->width * (d->direction == DNL_BOTH_CONCATENATED ? 2 : 1);
    dnl_tensor dst, result = DNL_TENSOR(l->type, l->steps, l->batch, outputs);
    int written;
    if (!dnl_infer_output(s, &d->dst, &result, "dst", &dst) || !dnl_check_real(s, &dst, "dst") ||
        !(l->backward ? dnl_add_written(s, &d->src, "src", DNL_FIELD(diff_src), &written)
                      : dnl_add_written(s, &dst, "dst", DNL_FIELD(dst), &written)))
        return false;
    s->op->bindings[written].optional = l->backward;
    l->read = l->backward ? dnl_add_tensor(s, &dst, DNL_FIELD(diff_dst))
                          : dnl_add_unpacked(s, &d->src, DNL_FIELD(src));
    for (int i = 0; i < DNL_RNN_PARAMETERS; i++)
        if (!dnl_add_rnn_parameter(s, d, l, i))
            return false;
    dnl_add_rnn_states(s, l);
    for (int i = 0; i < DNL_QUANTIZATION_FIELDS && !l->backward; i++)
        if (DNL_QUANTIZATION_FIELD(i) != DNL_FIELD(weights_scale)) /* which has a slot */
            s->op->undeclared |= 1u << i;
    return true;
}

#endif
