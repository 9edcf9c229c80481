/* The updates of SGD, Adam, RMSprop and Adagrad, as compat/reference/optimizers.py defines them. */

enum { RULE_SGD, RULE_ADAM, RULE_RMSPROP, RULE_ADAGRAD };
enum { UPDATE_TASK = 8192 };

/* The reals of the call, in this order. A term that is switched off is NaN. */
typedef struct {
    double gain, lr, clip_value, maximize, l1, l2, weight_decay, decoupled, momentum, dampening;
    double nesterov, beta1, beta2, eps, amsgrad, centered, lr_decay;
} settings;

/* One weight, with its gradient and its states. `rate` and `term` depend on its count of steps; see
 * set_rates. */
typedef struct {
    float *weight, *states[3];
    const float *gradient;
    idx count, first_item, *steps;
    float rate, term;
    double *sums;
} tensor;
typedef struct {
    settings s;
    int rule;
    tensor *tensors;
    idx count;
} update_job;

#define IS_ON(term) (!isnan(term))

static const tensor *tensor_of_item(const update_job *job, idx item) {
    idx low = 0, high = job->count;
    while (high - low > 1)
        *(job->tensors[(low + high) / 2].first_item <= item ? &low : &high) = (low + high) / 2;
    return &job->tensors[low];
}

/* Flush subnormals to zero. The moments of a dead unit would decay to them and stay there, and
 * processors compute with them slowly. */
INLINE vf without_subnormals(vf x) { return choose(vabs(x) < FLT_MIN, splat(0), x); }

INLINE void update_run(const int rule, const int is_plain, const settings *given,
                       const tensor *whole, idx first) {
    const settings s = *given;
    const tensor t = *whole;
    const float gain = (float)s.gain, limit = (float)s.clip_value, l1 = (float)s.l1;
    const float l2 = (float)(2 * s.l2), decay = (float)s.weight_decay;
    const float shrink =
        s.decoupled && IS_ON(s.weight_decay) ? (float)(1 - s.lr * s.weight_decay) : 1;
    const float momentum = (float)s.momentum;
    const float beta1 = (float)s.beta1, rest1 = (float)(1 - s.beta1), beta2 = (float)s.beta2;
    const float rest2 = (float)(1 - s.beta2), eps = (float)s.eps;
    const int has_momentum = IS_ON(s.momentum), is_amsgrad = s.amsgrad != 0;
    const int is_centred = s.centered != 0, is_nesterov = s.nesterov != 0;
#define STATE(i) load_part(t.states[i] + first + j, left)
#define KEEP(i, value) store_part(t.states[i] + first + j, without_subnormals(value), left)
    EACH_VECTOR(MIN(UPDATE_TASK, t.count - first), {
        vf weight = load_part(t.weight + first + j, left);
        vf g = load_part(t.gradient + first + j, left) * gain, change;
        if (!is_plain) {
            if (IS_ON(limit)) g = vmin(splat(limit), vmax(splat(-limit), g));
            if (s.maximize) g = -g;
            if (IS_ON(l1))
                g += choose(weight != weight, weight, truth(weight > 0) - truth(weight < 0)) * l1;
            if (IS_ON(l2)) g += weight * l2;
            if (IS_ON(decay) && !s.decoupled) g += weight * decay;
        }
        if (rule == RULE_ADAM) {
            const vf mean = STATE(0) * beta1 + g * rest1;
            vf square = STATE(1) * beta2 + g * rest2 * g;
            KEEP(0, mean), KEEP(1, square);
            if (is_amsgrad) square = maximum(STATE(2), square), KEEP(2, square);
            weight *= shrink, change = mean / (vsqrt(square) + t.term);
        } else if (rule == RULE_RMSPROP) {
            vf variance = STATE(0) * beta2 + g * rest2 * g;
            KEEP(0, variance);
            if (is_centred) {
                const vf mean = STATE(1) * beta2 + g * rest2;
                KEEP(1, mean), variance = vmax(splat(0), variance - mean * mean);
            }
            change = g / (vsqrt(variance) + eps);
            if (has_momentum)
                change += STATE(1 + is_centred) * momentum, KEEP(1 + is_centred, change);
        } else if (rule == RULE_ADAGRAD) {
            const vf total = STATE(0) + g * g;
            KEEP(0, total), change = g / (vsqrt(total) + eps);
        } else if (has_momentum) {
            const vf velocity = STATE(0) * momentum + g * t.term;
            KEEP(0, velocity), change = is_nesterov ? g + velocity * momentum : velocity;
        } else change = g;
        store_part(t.weight + first + j, weight - change * t.rate, left);
    });
#undef KEEP
#undef STATE
}

static void update_task(const void *given, idx item, int worker) {
    const update_job *job = given;
    const settings *s = &job->s;
    const tensor *t = tensor_of_item(job, item);
    const idx first = (item - t->first_item) * UPDATE_TASK;
    const int is_plain = !IS_ON(s->clip_value) && !s->maximize && !IS_ON(s->l1) && !IS_ON(s->l2)
                         && (s->decoupled || !IS_ON(s->weight_decay));
    if (job->rule == RULE_ADAM)
        is_plain ? update_run(RULE_ADAM, 1, s, t, first) : update_run(RULE_ADAM, 0, s, t, first);
    else if (job->rule == RULE_SGD) update_run(RULE_SGD, 0, s, t, first);
    else if (job->rule == RULE_RMSPROP) update_run(RULE_RMSPROP, 0, s, t, first);
    else update_run(RULE_ADAGRAD, 0, s, t, first);
}

static void set_rates(const update_job *job, tensor *t, double step) {
    const settings *s = &job->s;
    t->rate = (float)(job->rule == RULE_ADAGRAD ? s->lr / (1 + (step - 1) * s->lr_decay) : s->lr);
    t->term = (float)(IS_ON(s->dampening) && step != 1 ? 1 - s->dampening : 1);
    if (job->rule != RULE_ADAM) return;
    const double correction = sqrt(1 - pow(s->beta2, step));
    t->rate = (float)(s->lr * correction / (1 - pow(s->beta1, step)));
    t->term = (float)(s->eps * correction);
}

/* Take one optimiser step. The operands are all the weights, then all their gradients, then their
 * step counters, and then the states of each weight in turn. The integer is the rule. Nothing
 * changes unless every check passes. */
static void update(call *c) {
    update_job job = {.rule = (int)integer(c, 0, 0, RULE_ADAGRAD)};
    const settings *s = &job.s;
    REQUIRE(c->real_count == sizeof job.s / sizeof(double));
    memcpy(&job.s, c->reals, sizeof job.s);
    const idx states =
        job.rule == RULE_ADAM ? 2 + (s->amsgrad != 0)
        : job.rule == RULE_ADAGRAD
            ? 1
            : IS_ON(s->momentum) + (job.rule == RULE_RMSPROP ? 1 + (s->centered != 0) : 0);
    const idx count = job.count = c->array_count / (3 + states);
    REQUIRE(count && c->array_count == count * (3 + states));
    job.tensors = temporary(c, count, sizeof(tensor));
    idx items = 0, values = 0;
    for (idx i = 0; i < count; i++) {
        tensor *t = &job.tensors[i];
        t->count = count_of(operand(c, i, F32, ANY));
        t->first_item = items;
        items += CEIL(t->count, UPDATE_TASK);
        values += t->count;
        t->weight = result_of(c, i, F32, t->count);
        t->gradient = values_of(c, count + i, F32, t->count);
        t->steps = result_of(c, 2 * count + i, I64, 1);
        REQUIRE(t->gradient && t->steps && *t->steps < INT64_MAX);
        for (idx state = 0; state < states; state++)
            REQUIRE(t->states[state] = result_of(c, 3 * count + i * states + state, F32, t->count));
        if (i && *t->steps == *t[-1].steps) t->rate = t[-1].rate, t->term = t[-1].term;
        else set_rates(&job, t, (double)*t->steps + 1);
    }
    for (idx i = 0; i < count; i++) ++*job.tensors[i].steps;
    share(threads_for(c, 3. * values * MOVING_COST), items, update_task, &job);
}

static void squares_task(const void *given, idx item, int worker) {
    const tensor *t = tensor_of_item(given, item);
    const idx first = (item - t->first_item) * UPDATE_TASK;
    const idx count = MIN(UPDATE_TASK, t->count - first);
    vd sums[4] = {{0}};
    idx at = 0;
#define ADD_SQUARES(v, i) \
    sums[i] += low_half(v) * low_half(v), sums[i + 1] += high_half(v) * high_half(v)
    for (; at + 2 * VL <= count; at += 2 * VL) {
        ADD_SQUARES(load(t->gradient + first + at), 0);
        ADD_SQUARES(load(t->gradient + first + at + VL), 2);
    }
    EACH_VECTOR(count - at, ADD_SQUARES(load_part(t->gradient + first + at + j, left), 0));
#undef ADD_SQUARES
    t->sums[item] = sum_doubles((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

/* Write to the first operand the sum of the squares of all the others. */
static void squared_norm(call *c) {
    double *total = result_of(c, 0, F64, 1);
    update_job job = {.count = c->array_count - 1};
    REQUIRE(total && job.count);
    job.tensors = temporary(c, job.count, sizeof(tensor));
    idx items = 0, values = 0;
    for (idx i = 0; i < job.count; i++) {
        tensor *t = &job.tensors[i];
        t->count = count_of(operand(c, 1 + i, F32, ANY));
        t->gradient = values_of(c, 1 + i, F32, t->count);
        t->first_item = items, items += CEIL(t->count, UPDATE_TASK), values += t->count;
    }
    double *sums = temporary(c, items, sizeof *sums);
    for (idx i = 0; i < job.count; i++) job.tensors[i].sums = sums;
    share(threads_for(c, (double)values * MOVING_COST / 2), items, squares_task, &job);
    *total = 0;
    for (idx i = 0; i < items; i++) *total += sums[i];
}
