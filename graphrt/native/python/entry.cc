// The one file of the bindings that is compiled for each build, since it holds the module's name.
#include "python/module.h"

#define EXPANDED_MODULE(name, variable) NB_MODULE(name, variable)
EXPANDED_MODULE(GRAPHRT_MODULE, module) { graphrt::define_all(module); }
