/* Calls MIOpen as PyTorch does: from a library that is linked to it, outside the global scope. */
#define WORDS(W) W(a), W(b), W(c), W(d), W(e), W(f), W(g), W(h), W(i), W(j), W(k), W(l), W(m), W(n)
#define PARAMETER(name) void *name
#define ARGUMENT(name) name
#define LINK(name)                                           \
    int miopen##name(WORDS(PARAMETER));                      \
    int linked##name(WORDS(PARAMETER)) {                     \
        volatile int status = miopen##name(WORDS(ARGUMENT)); \
        return status; /* Not a tail call. */                \
    }

LINK(FindConvolutionForwardAlgorithm)
LINK(FindConvolutionBackwardDataAlgorithm)
LINK(FindConvolutionBackwardWeightsAlgorithm)
LINK(ConvolutionForwardGetSolution)
LINK(ConvolutionBackwardDataGetSolution)
LINK(ConvolutionBackwardWeightsGetSolution)
LINK(CreateConvProblem)
LINK(SetProblemTensorDescriptor)
LINK(DestroyProblem)
LINK(FindSolutions)
LINK(ConvolutionForwardGetWorkSpaceSize)
LINK(ConvolutionForwardGetSolutionCount)
LINK(ConvolutionBackwardDataGetWorkSpaceSize)
LINK(ConvolutionBackwardDataGetSolutionCount)
LINK(ConvolutionBackwardWeightsGetWorkSpaceSize)
LINK(ConvolutionBackwardWeightsGetSolutionCount)
