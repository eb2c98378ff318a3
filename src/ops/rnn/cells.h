/* The cells, forward and backward, as lane programs. Each lane is one unit of one sequence.
 *
 * Forward, a cell finds W x in the gates' sheet and R h in the sums, and updates the state in
 * place. Backward, it turns the state's gradient into that of the gates before their
 * activations. */
#ifndef DNL_OPS_RNN_CELLS_H
#define DNL_OPS_RNN_CELLS_H

#include "sheets.h"

/* In PyTorch's order. */
enum { DNL_LSTM_I, DNL_LSTM_F, DNL_LSTM_G, DNL_LSTM_O };
enum { DNL_GRU_R, DNL_GRU_Z, DNL_GRU_N };

typedef struct dnl_cell_writer {
    dnl_program *p;
    const dnl_rnn_layer *layer;
    const dnl_sheets *sheets;
} dnl_cell_writer;

typedef void dnl_cell_body(const dnl_cell_writer *w);

/* ---- Sheets ---------------------------------------------------------------------------------- */

/* A sheet with one vector a row has only gate 0. */
static dnl_place dnl_gate_place(const dnl_cell_writer *w, int name, int gate)
{
    static const int lstm[2][4] = {{0, 1, 2, 3}, {0, 2, 3, 1}}, gru[2][3] = {{0, 1, 2}, {1, 0, 2}};
    const dnl_rnn_layer *l = w->layer;
    const dnl_sheet *sheet = &w->sheets->sheet[name];
    bool peephole =
        name == DNL_SHEET_DIFF_PEEPHOLES || name == dnl_parameter_sheet(DNL_RNN_PEEPHOLES);
    int index = l->cell == DNL_CELL_GRU ? gru[l->gate_order][gate] : lstm[l->gate_order][gate];
    dnl_place place = {name, sheet->type,
                       dnl_min(index, peephole ? 2 : 3) * l->hidden * sheet->col};
    return place;
}

DNL_COLD static dnl_value dnl_get_gate(const dnl_cell_writer *w, int name, int gate)
{
    dnl_place place = dnl_gate_place(w, name, gate);
    return dnl_lane_widen(w->p, place.type, dnl_lane_load(w->p, place));
}

DNL_COLD static dnl_value dnl_get_unit(const dnl_cell_writer *w, int name)
{
    return dnl_lane_load(w->p, dnl_place_of(name, DNL_F32));
}

/* These two skip a sheet that the layer does not use, and return the value. */
DNL_COLD static dnl_value dnl_put_gate(const dnl_cell_writer *w, int name, int gate, dnl_value x)
{
    if (w->sheets->sheet[name].span != DNL_UNUSED)
        dnl_lane_store(w->p, dnl_gate_place(w, name, gate), x);
    return x;
}

DNL_COLD static dnl_value dnl_put_unit(const dnl_cell_writer *w, int name, dnl_value x)
{
    if (w->sheets->sheet[name].span != DNL_UNUSED)
        dnl_lane_store(w->p, dnl_place_of(name, DNL_F32), x);
    return x;
}

/* ---- Forward --------------------------------------------------------------------------------- */

DNL_COLD static dnl_value dnl_gate_sum(const dnl_cell_writer *w, int gate)
{
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, gate);
    return dnl_lane_add(w->p, from_input, dnl_get_gate(w, DNL_SHEET_SUMS, gate));
}

/* The rough reduction shows only in a gate that is all but shut. */
static dnl_value dnl_open_gate(const dnl_cell_writer *w, dnl_value sum)
{
    return dnl_lane_sigmoid(w->p, sum, DNL_REDUCE_ROUGHLY);
}

/* x + peephole * c */
static dnl_value dnl_peep(const dnl_cell_writer *w, int gate, dnl_value c, dnl_value x)
{
    if (!w->layer->has_peepholes)
        return x;
    return dnl_lane_fma(w->p, c, dnl_get_gate(w, dnl_parameter_sheet(DNL_RNN_PEEPHOLES), gate), x);
}

static dnl_value dnl_save_gate(const dnl_cell_writer *w, int gate, dnl_value x)
{
    return w->layer->training ? dnl_put_gate(w, DNL_SHEET_GATES, gate, x) : x;
}

static void dnl_put_hidden(const dnl_cell_writer *w, dnl_value h)
{
    dnl_put_unit(w, DNL_SHEET_OUTPUT, dnl_put_unit(w, DNL_SHEET_HIDDEN, h));
}

DNL_COLD static void dnl_plain_cell(const dnl_cell_writer *w)
{
    dnl_value sum = dnl_gate_sum(w, 0);
    dnl_value h = w->layer->cell == DNL_CELL_TANH ? dnl_lane_tanh(w->p, sum)
                  : w->layer->cell == DNL_CELL_RELU
                      ? dnl_lane_relu(w->p, sum)
                      : dnl_lane_sigmoid(w->p, sum, DNL_REDUCE_CLOSELY);
    dnl_put_hidden(w, dnl_save_gate(w, 0, h));
}

typedef struct dnl_ratio {
    dnl_value above, below;
} dnl_ratio;

/* Tanh and the logistic function each end in a division, which is their slowest step. This takes it
 * back from the newest value, so that the product of two of them needs only one. */
static dnl_ratio dnl_undivided(dnl_program *p, dnl_value newest)
{
    const dnl_step *step = &p->steps[newest];
    bool divides = step->op == DNL_LANE_DIV;
    dnl_ratio ratio = {divides ? step->in[0] : newest,
                       divides ? step->in[1] : dnl_lane_float(p, 1)};
    p->count -= divides;
    return ratio;
}

static dnl_value dnl_multiply_ratios(dnl_program *p, dnl_ratio a, dnl_ratio b)
{
    dnl_value above = dnl_lane_mul(p, a.above, b.above);
    return dnl_lane_div(p, above, dnl_lane_mul(p, a.below, b.below));
}

DNL_COLD static dnl_value dnl_lstm_gate(const dnl_cell_writer *w, int gate, dnl_value c)
{
    dnl_value sum = dnl_gate_sum(w, gate);
    return gate == DNL_LSTM_G ? dnl_lane_tanh(w->p, sum)
                              : dnl_open_gate(w, dnl_peep(w, gate, c, sum));
}

DNL_COLD static dnl_ratio dnl_lstm_ratio(const dnl_cell_writer *w, int gate, dnl_value c)
{
    dnl_ratio ratio = dnl_undivided(w->p, dnl_lstm_gate(w, gate, c));
    if (w->layer->training)
        dnl_save_gate(w, gate, dnl_lane_div(w->p, ratio.above, ratio.below));
    return ratio;
}

DNL_COLD static void dnl_lstm_cell(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value old = dnl_put_unit(w, DNL_SHEET_OLD_CELL, dnl_get_unit(w, DNL_SHEET_CELL));
    dnl_ratio i = dnl_lstm_ratio(w, DNL_LSTM_I, old);
    dnl_value added = dnl_multiply_ratios(p, i, dnl_lstm_ratio(w, DNL_LSTM_G, old));
    dnl_value f = dnl_save_gate(w, DNL_LSTM_F, dnl_lstm_gate(w, DNL_LSTM_F, old));
    dnl_value c = dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_fma(p, f, old, added));
    dnl_ratio o = dnl_lstm_ratio(w, DNL_LSTM_O, c);
    dnl_value h = dnl_multiply_ratios(p, o, dnl_undivided(p, dnl_lane_tanh(p, c)));
    if (w->layer->has_projection)
        dnl_put_unit(w, DNL_SHEET_INNER, h);
    else
        dnl_put_hidden(w, h);
}

static dnl_value dnl_gru_gate(const dnl_cell_writer *w, int gate)
{
    return dnl_open_gate(w, dnl_gate_sum(w, gate));
}

/* h = (1 - z) n + z h, where n = tanh(sum). Only the last step waits for n. */
DNL_COLD static void dnl_gru_update(const dnl_cell_writer *w, dnl_value z, dnl_value sum)
{
    dnl_program *p = w->p;
    dnl_value kept = dnl_lane_mul(p, z, dnl_get_unit(w, DNL_SHEET_HIDDEN));
    dnl_value share = dnl_lane_sub(p, dnl_lane_float(p, 1), z);
    dnl_value n = dnl_save_gate(w, DNL_GRU_N, dnl_lane_tanh(p, sum));
    dnl_put_hidden(w, dnl_lane_fma(p, share, n, kept));
}

DNL_COLD static void dnl_gru_cell(const dnl_cell_writer *w)
{
    dnl_value r = dnl_save_gate(w, DNL_GRU_R, dnl_gru_gate(w, DNL_GRU_R));
    dnl_value z = dnl_save_gate(w, DNL_GRU_Z, dnl_gru_gate(w, DNL_GRU_Z));
    dnl_value recurrent =
        dnl_put_unit(w, DNL_SHEET_INNER, dnl_get_gate(w, DNL_SHEET_SUMS, DNL_GRU_N));
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_gru_update(w, z, dnl_lane_fma(w->p, r, recurrent, from_input));
}

/* With the reset first, the product of R and r h comes between these two. */
DNL_COLD static void dnl_gru_reset(const dnl_cell_writer *w)
{
    dnl_value r = dnl_save_gate(w, DNL_GRU_R, dnl_gru_gate(w, DNL_GRU_R));
    dnl_put_unit(w, DNL_SHEET_INNER, dnl_lane_mul(w->p, r, dnl_get_unit(w, DNL_SHEET_HIDDEN)));
    dnl_put_gate(w, DNL_SHEET_GATES, DNL_GRU_Z, dnl_gru_gate(w, DNL_GRU_Z));
}

DNL_COLD static void dnl_gru_after_reset(const dnl_cell_writer *w)
{
    dnl_value z = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_Z);
    dnl_value from_input = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_gru_update(w, z, dnl_lane_add(w->p, from_input, dnl_get_unit(w, DNL_SHEET_SUMS)));
}

static void dnl_save_hidden(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_OLD_HIDDEN, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

static void dnl_output_hidden(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_OUTPUT, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

/* ---- Backward -------------------------------------------------------------------------------- */

/* From the gradient of an activation's result y to that of its argument. */
static dnl_value dnl_through_sigmoid(dnl_program *p, dnl_value gradient, dnl_value y)
{
    return dnl_lane_mul(p, gradient, dnl_lane_fnma(p, y, y, y));
}

static dnl_value dnl_through_tanh(dnl_program *p, dnl_value gradient, dnl_value y)
{
    return dnl_lane_mul(p, gradient, dnl_lane_fnma(p, y, y, dnl_lane_float(p, 1)));
}

static dnl_value dnl_through_relu(dnl_program *p, dnl_value gradient, dnl_value y)
{
    dnl_value zero = dnl_lane_float(p, 0);
    return dnl_lane_select(p, y, DNL_IF_LE, zero, zero, gradient);
}

/* h goes both to dst and to the next step. */
static dnl_value dnl_hidden_gradient(const dnl_cell_writer *w)
{
    dnl_value from_dst = dnl_get_unit(w, DNL_SHEET_OUTPUT);
    return dnl_lane_add(w->p, from_dst, dnl_get_unit(w, DNL_SHEET_HIDDEN));
}

DNL_COLD static void dnl_plain_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value dh = dnl_hidden_gradient(w), h = dnl_get_unit(w, DNL_SHEET_GATES);
    dnl_value d = w->layer->cell == DNL_CELL_TANH   ? dnl_through_tanh(p, dh, h)
                  : w->layer->cell == DNL_CELL_RELU ? dnl_through_relu(p, dh, h)
                                                    : dnl_through_sigmoid(p, dh, h);
    dnl_put_unit(w, DNL_SHEET_DIFF_GATES, d);
}

static void dnl_projection_back(const dnl_cell_writer *w)
{
    dnl_put_unit(w, DNL_SHEET_DIFF_PROJECTED, dnl_hidden_gradient(w));
}

/* Stores the gradient `d` of a gate that peeps at c, and returns dc with the peephole's share. */
DNL_COLD static dnl_value dnl_lstm_gate_back(const dnl_cell_writer *w, int gate, dnl_value d,
                                             dnl_value c, dnl_value dc)
{
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, gate, d);
    if (w->layer->has_peepholes)
        dnl_put_gate(w, DNL_SHEET_DIFF_PEEPHOLES, gate, dnl_lane_mul(w->p, d, c));
    return dnl_peep(w, gate, d, dc);
}

/* Working out c and tanh(c) again costs less than keeping them. */
DNL_COLD static void dnl_lstm_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value old = dnl_get_unit(w, DNL_SHEET_OLD_CELL);
    dnl_value i = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_I);
    dnl_value f = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_F);
    dnl_value g = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_G);
    dnl_value c = dnl_lane_fma(p, f, old, dnl_lane_mul(p, i, g)), squashed = dnl_lane_tanh(p, c);

    dnl_value dh =
        w->layer->has_projection ? dnl_get_unit(w, DNL_SHEET_SUMS) : dnl_hidden_gradient(w);
    dnl_value o = dnl_get_gate(w, DNL_SHEET_GATES, DNL_LSTM_O);
    dnl_value dc = dnl_through_tanh(p, dnl_lane_mul(p, dh, o), squashed);
    dc = dnl_lane_add(p, dc, dnl_get_unit(w, DNL_SHEET_CELL));
    dnl_value d = dnl_through_sigmoid(p, dnl_lane_mul(p, dh, squashed), o);
    dc = dnl_lstm_gate_back(w, DNL_LSTM_O, d, c, dc);

    d = dnl_through_tanh(p, dnl_lane_mul(p, dc, i), g);
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, DNL_LSTM_G, d);
    d = dnl_through_sigmoid(p, dnl_lane_mul(p, dc, g), i);
    dnl_value d_old = dnl_lstm_gate_back(w, DNL_LSTM_I, d, old, dnl_lane_mul(p, dc, f));
    d = dnl_through_sigmoid(p, dnl_lane_mul(p, dc, old), f);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lstm_gate_back(w, DNL_LSTM_F, d, old, d_old));
}

/* From the gradient of r or z, which is the same for W x and R h. */
DNL_COLD static void dnl_gru_gate_back(const dnl_cell_writer *w, int gate, dnl_value gradient,
                                       dnl_value y)
{
    dnl_value d = dnl_through_sigmoid(w->p, gradient, y);
    dnl_put_gate(w, DNL_SHEET_DIFF_RECURRENT, gate, dnl_put_gate(w, DNL_SHEET_DIFF_GATES, gate, d));
}

DNL_COLD static void dnl_gru_cell_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value dh = dnl_hidden_gradient(w);
    dnl_value z = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_Z);
    dnl_value n = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_N);
    dnl_value gap = dnl_lane_sub(p, dnl_get_unit(w, DNL_SHEET_OLD_HIDDEN), n);
    dnl_gru_gate_back(w, DNL_GRU_Z, dnl_lane_mul(p, dh, gap), z);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_mul(p, dh, z));
    dnl_value dn = dnl_through_tanh(p, dnl_lane_fnma(p, dh, z, dh), n);
    dnl_put_gate(w, DNL_SHEET_DIFF_GATES, DNL_GRU_N, dn);
    if (w->layer->reset_first)
        return;
    dnl_value r = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_R);
    dnl_put_gate(w, DNL_SHEET_DIFF_RECURRENT, DNL_GRU_N, dnl_lane_mul(p, dn, r));
    dnl_gru_gate_back(w, DNL_GRU_R, dnl_lane_mul(p, dn, dnl_get_unit(w, DNL_SHEET_INNER)), r);
}

/* With the reset first, r has to wait for a product that gives the gradient of r h. */
DNL_COLD static void dnl_gru_reset_back(const dnl_cell_writer *w)
{
    dnl_program *p = w->p;
    dnl_value d = dnl_get_unit(w, DNL_SHEET_SUMS), r = dnl_get_gate(w, DNL_SHEET_GATES, DNL_GRU_R);
    dnl_put_unit(w, DNL_SHEET_CELL, dnl_lane_fma(p, d, r, dnl_get_unit(w, DNL_SHEET_CELL)));
    dnl_gru_gate_back(w, DNL_GRU_R, dnl_lane_mul(p, d, dnl_get_unit(w, DNL_SHEET_OLD_HIDDEN)), r);
}

#endif
