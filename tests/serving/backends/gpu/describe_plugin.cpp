// Prints what a plugin library tells TensorRT's builder, a line of JSON for each creator.
#include <NvInfer.h>
#include <dlfcn.h>

#include <cstdio>
#include <memory>

using namespace nvinfer1;

int main(int, char** arguments) {
  using Creators = IPluginCreatorInterface* const* (*)(int32_t&);
  int32_t count = 0;
  const auto creators = Creators(dlsym(dlopen(arguments[1], RTLD_NOW), "getCreators"))(count);
  for (int c = 0; c < count; ++c) {
    auto* creator = static_cast<IPluginCreatorV3One*>(creators[c]);
    const std::unique_ptr<IPluginV3> first(
        creator->createPlugin("layer", creator->getFieldNames(), TensorRTPhase::kBUILD));
    const std::unique_ptr<IPluginV3> plugin(first->clone());
    auto* build = static_cast<IPluginV3OneBuild*>(plugin->getCapabilityInterface(PluginCapabilityType::kBUILD));
    auto* runtime = static_cast<IPluginV3OneRuntime*>(plugin->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
    const int inputs = creator->getPluginName()[0] == 'A' ? 6 : 5, ports = inputs + 2;
    std::printf(R"({"name": "%s", "fields": %d, "outputs": %d, "shapes": [)", creator->getPluginName(),
                runtime->getFieldsToSerialize()->nbFields, build->getNbOutputs());

    // An expression is only passed on, so axis a of input i can be the address of mark 10 i + a.
    static char marks[64];
    DimsExprs given[3], made[2];
    for (int i = 0; i < 9; ++i) given[i / 3].d[i % 3] = (IDimensionExpr*)&marks[i / 3 * 10 + i % 3];
    build->getOutputShapes(given, inputs, nullptr, 0, made, 2, *(IExprBuilder*)marks);
    for (int i = 0; i < 4; ++i) std::printf("%s%d", i ? ", " : "", int((char*)made[i / 2].d[i % 2] - marks));

    // Every assignment of three types to the ports, in base 3, and then all again in another format.
    const DataType types[] = {DataType::kFLOAT, DataType::kHALF, DataType::kINT32};
    std::printf(R"(], "taken": [)");
    int assignments = 1;
    for (int p = 0; p < ports; ++p) assignments *= 3;
    for (int code = 0, printed = 0; code < 2 * assignments; ++code) {
      DynamicPluginTensorDesc described[8];
      bool all = true;
      for (int p = 0, rest = code; p < ports; ++p, rest /= 3) {
        described[p].desc.type = types[rest % 3];
        described[p].desc.format = code < assignments ? TensorFormat::kLINEAR : TensorFormat::kCHW4;
        all &= build->supportsFormatCombination(p, described, inputs, 2);
      }
      DataType results[2];
      build->getOutputDataTypes(results, 2, &described[0].desc.type, inputs);
      if (all) std::printf("%s[%d, %d, %d]", printed++ ? ", " : "", code, int(results[0]), int(results[1]));
    }
    std::printf("]}\n");
  }
}
