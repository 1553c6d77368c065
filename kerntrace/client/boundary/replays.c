// Puts each launch in a graph through the gate, at each replay.
//
// A node that is left out gets its original back, in the executable graph alone. One that cannot be
// changed safely keeps its twin, which then records nothing unless the replay is given a turn.

#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>

#include "boundary.h"

struct node {
    CUgraphNode at;      // if it may be changed, or be named by the program
    Node_v2 launch;      // of the twin, with a copy of its arguments if it may be changed
    struct gated gated;  // without an id, it has no probes
    struct admission admission;
    int is_disabled, holds_original;
};

static struct followed {
    CUgraphExec handle;
    uint64_t context;
    CUgraph graph;  // which has the nodes, so it must last as long as they may be changed
    int is_orphan;  // as the program has destroyed that
    size_t count;
    struct node *nodes;
} *all;  // in order of handle, as a server may replay thousands
static size_t graphs;
static pthread_mutex_t following = PTHREAD_MUTEX_INITIALIZER;

// Where it is, or would go.
static size_t place_of(CUgraphExec handle) {
    size_t low = 0, high = graphs;
    while (low < high) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)all[middle].handle < (uintptr_t)handle) low = middle + 1;
        else high = middle;
    }
    return low;
}

static struct followed *find(CUgraphExec handle) {
    const size_t at = place_of(handle);
    return at < graphs && all[at].handle == handle ? all + at : NULL;
}

static struct gated gated_of(CUfunction function, uint64_t context) {
    struct gated gated = {0};
    pthread_mutex_lock(&tables);
    const struct handle *found = look_up(function);
    if (found && found->kernel && found->context == context) {
        const struct twin *twin = found->twin;
        gated = twin ? (struct gated){twin->id, twin->control, twin->original}
                     : as_adopted(found->kernel, function);
    }
    pthread_mutex_unlock(&tables);
    return gated;
}

// One block holds the pointers, and then what they point to.
static void **copy_arguments(const Node_v2 *launch) {
    size_t count = 0, offset = 0, size = 0, end = 0;
    CUresult status;
    while (!(status = CU(cuFuncGetParamInfo, launch->func, count, &offset, &size)))
        ++count, end = offset + size > end ? offset + size : end;
    if (status != CUDA_ERROR_INVALID_VALUE || launch->extra || (count && !launch->kernelParams))
        return NULL;
    // A driver that cannot list them must not pass for a kernel that has none.
    void **copy = count || !launch->kernelParams ? malloc(++end + count * sizeof *copy) : NULL;
    for (size_t i = 0; copy && i < count; ++i) {
        CU(cuFuncGetParamInfo, launch->func, i, &offset, &size);
        copy[i] = memcpy((char *)(copy + count) + offset, launch->kernelParams[i], size);
    }
    return copy;
}

static void describe(struct followed *graph, struct node *node, const Node_v2 *launch,
                     struct gated gated) {
    free(node->launch.kernelParams);
    node->gated = gated, node->holds_original = 0;
    node->launch = *launch, node->launch.kern = NULL, node->launch.ctx = NULL;
    const int may_change = graph->graph && node->at && node->gated.original;
    if (!(node->launch.kernelParams = may_change ? copy_arguments(launch) : NULL))
        node->gated.original = NULL;
}

static int is_changed_on_the_device(CUgraphNode at) {
    CUkernelNodeAttrValue value = {0};
    CU(cuGraphKernelNodeGetAttribute, at, CU_LAUNCH_ATTRIBUTE_DEVICE_UPDATABLE_KERNEL_NODE, &value);
    return value.deviceUpdatableKernelNode.deviceUpdatable;
}

// Returns whether the host alone changes them. Those of conditional nodes are not counted.
static int add_nodes(struct followed *graph, CUgraph part) {
    size_t count = 0;
    int is_the_hosts = 1;
    CUgraphNode *nodes = CU(cuGraphGetNodes, part, NULL, &count) ? NULL : calloc(count + 1, 8);
    if (nodes && CU(cuGraphGetNodes, part, nodes, &count)) count = 0;
    for (size_t i = 0; nodes && i < count; ++i) {
        CUgraphNodeType type;
        CUgraph child;
        Node_v2 launch = {0};
        struct node *more;
        struct gated gated;
        if (CU(cuGraphNodeGetType, nodes[i], &type)) continue;
        if (type == CU_GRAPH_NODE_TYPE_GRAPH &&
            !CU(cuGraphChildGraphNodeGetGraph, nodes[i], &child))
            is_the_hosts &= add_nodes(graph, child);
        if (type != CU_GRAPH_NODE_TYPE_KERNEL) continue;
        is_the_hosts &= !is_changed_on_the_device(nodes[i]);
        if (CU(cuGraphKernelNodeGetParams, nodes[i], &launch) ||
            !(gated = gated_of(launch.func, graph->context)).id ||
            !(more = realloc(graph->nodes, (graph->count + 1) * sizeof *more)))
            continue;
        graph->nodes = more, more += graph->count++;
        *more = (struct node){part == graph->graph ? nodes[i] : NULL};
        describe(graph, more, &launch, gated);
    }
    free(nodes);
    return is_the_hosts;
}

static void drop(struct followed *place) {
    if (!place) return;
    struct followed graph = *place;
    memmove(place, place + 1, (all + --graphs - place) * sizeof *all);
    for (size_t i = 0; i < graphs && graph.is_orphan; ++i)
        if (all[i].graph == graph.graph) graph.is_orphan = 0;
    if (graph.is_orphan) CU(cuGraphDestroy, graph.graph);
    for (size_t i = 0; i < graph.count; ++i) free(graph.nodes[i].launch.kernelParams);
    free(graph.nodes);
}

void follow_graph(CUgraphExec handle, CUgraph source, int may_change) {
    if (!has_probes || !has_gate()) return;
    const uint64_t context = current_context();
    pthread_mutex_lock(&following);
    // An earlier one of this name may have gone with its context, and its graph too.
    struct followed *old = find(handle);
    if (old && may_change) old->is_orphan = 0;
    drop(old);
    struct followed *more = realloc(all, (graphs + 1) * sizeof *all);
    if (more) {
        all = more;
        struct followed *graph = all + place_of(handle);
        memmove(graph + 1, graph, (all + graphs++ - graph) * sizeof *all);
        *graph = (struct followed){handle, context, may_change ? source : NULL};
        if (!add_nodes(graph, source)) graph->graph = NULL;
        if (!graph->count) drop(graph);
    }
    pthread_mutex_unlock(&following);
}

void forget_graph(CUgraphExec handle) {
    pthread_mutex_lock(&following);
    drop(find(handle));
    pthread_mutex_unlock(&following);
}

int keeps_graph(CUgraph source) {
    int is_kept = 0;
    pthread_mutex_lock(&following);
    for (struct followed *each = all; each < all + graphs; ++each)
        if (source && each->graph == source) is_kept = each->is_orphan = 1;
    pthread_mutex_unlock(&following);
    return is_kept;
}

// Without an executable graph, in every one.
#define FOR_THE_NODE(made, sought, ...)                                                 \
    pthread_mutex_lock(&following);                                                     \
    for (struct followed *graph = all; graph < all + graphs; ++graph)                   \
        for (size_t i = 0; (!made || graph->handle == made) && i < graph->count; ++i) { \
            struct node *node = graph->nodes + i;                                       \
            if (node->at == sought) __VA_ARGS__;                                        \
        }                                                                               \
    pthread_mutex_unlock(&following)

void note_node(CUgraphExec handle, CUgraphNode at, const Node_v2 *launch) {
    FOR_THE_NODE(handle, at, describe(graph, node, launch, gated_of(launch->func, graph->context)));
}

void enable_node(CUgraphExec handle, CUgraphNode at, int is_enabled) {
    FOR_THE_NODE(handle, at, node->is_disabled = !is_enabled);
}

void forget_node(CUgraphNode at) {
    const CUgraphExec any = NULL;
    FOR_THE_NODE(any, at, node->at = NULL, node->gated.original = NULL);
}

static void put_in(const struct followed *graph, struct node *node, int is_original) {
    Node_v2 launch = node->launch;
    if (!graph->graph || !node->gated.original || node->holds_original == is_original) return;
    launch.func = is_original ? node->gated.original : launch.func;
    if (CU(cuGraphExecKernelNodeSetParams, graph->handle, node->at, &launch))
        node->gated.original = NULL;
    else node->holds_original = is_original;
}

// On every SM, as a replay is told from the one before by its blocks coming again.
static void choose_in(const struct followed *graph, CUstream stream) {
    CUdeviceptr control = 0;
    int is_wanted = 0;
    for (struct node *node = graph->nodes; node < graph->nodes + graph->count; ++node) {
        const Node_v2 *launch = &node->launch;
        const uint64_t blocks = (uint64_t)launch->gridDimX * launch->gridDimY * launch->gridDimZ;
        node->admission = (struct admission){0};
        if (!node->gated.id || node->is_disabled || (node->holds_original && !node->gated.original))
            continue;
        const struct admission admission = admit(node->gated.id, blocks, 0);
        put_in(graph, node, !admission.is_admitted);
        if (node->holds_original) continue;
        node->admission = admission, is_wanted |= admission.is_admitted;
        control = node->gated.control ?: control;
    }
    const int is_closed = give_turn(control, stream, is_wanted ? 0 : NO_SMS) && !is_wanted;
    for (struct node *node = graph->nodes; node < graph->nodes + graph->count; ++node)
        if (node->admission.count && !(is_closed && node->gated.control))
            count_as_probed(node->admission);
}

void choose_nodes(CUgraphExec handle, CUstream stream) {
    CUstreamCaptureStatus capture;
    pthread_mutex_lock(&following);
    const struct followed *graph = find(handle);
    if (graph && graph->context == current_context() &&
        !CU(cuStreamIsCapturing, stream, &capture) && !capture)
        choose_in(graph, stream);
    pthread_mutex_unlock(&following);
}

static void forget_the_parents(void) {
    all = NULL, graphs = 0, pthread_mutex_init(&following, NULL);
}

__attribute__((constructor)) static void start(void) {
    pthread_atfork(NULL, NULL, forget_the_parents);
}
