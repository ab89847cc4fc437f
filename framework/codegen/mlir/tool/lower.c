#include "codegen/mlir/tool/lower.h"

#include <llvm-c/Core.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>
#include <mlir-c/IR.h>
#include <mlir-c/Pass.h>
#include <mlir-c/RegisterEverything.h>
#include <mlir-c/Target/LLVMIR.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"

#define OPTIMISE "canonicalize,cse,loop-invariant-code-motion,"
#define TO_LLVM                                                                                    \
    "convert-scf-to-cf,convert-vector-to-llvm,convert-math-to-llvm,convert-arith-to-llvm,"         \
    "convert-cf-to-llvm,reconcile-unrealized-casts"

/* Without the expansion, a CPU would convert bf16 by calls. */
static const char cpu_passes[] = OPTIMISE "arith-expand{include-bf16=1}," TO_LLVM;
static const char gpu_passes[] = OPTIMISE TO_LLVM;

/* The driver compiles Ampere's PTX for any later GPU. */
static const struct {
    const char *flavour, *triple, *processor, *features;
} machines[] = {
    {"ptx", "nvptx64-nvidia-cuda", "sm_80", "+ptx78"},
    {"avx512", NULL, "haswell", "+avx512f,+avx512bw,+avx512dq,+avx512vl,+evex512"},
    {"avx2", NULL, "haswell", ""},
    {"portable", NULL, "generic", ""},
};

struct bt_lowering {
    MlirContext context;
    MlirPassManager passes;
    LLVMTargetMachineRef machine;
    bool gpu;
};

static void print_complaint(MlirStringRef text, void *unused)
{
    (void)unused;
    fwrite(text.data, 1, text.length, stderr);
}

static bt_status open_mlir(bt_lowering *l, bt_error *err)
{
    MlirDialectRegistry registry = mlirDialectRegistryCreate();
    mlirRegisterAllDialects(registry);
    mlirRegisterAllPasses();
    l->context = mlirContextCreateWithRegistry(registry, false);
    mlirDialectRegistryDestroy(registry);
    mlirRegisterAllLLVMTranslations(l->context);
    l->passes = mlirPassManagerCreate(l->context);
    MlirLogicalResult added = mlirOpPassManagerAddPipeline(
        mlirPassManagerGetAsOpPassManager(l->passes),
        mlirStringRefCreateFromCString(l->gpu ? gpu_passes : cpu_passes), print_complaint, NULL);
    return mlirLogicalResultIsSuccess(added)
               ? BT_OK
               : BT_FAIL(err, BT_FAILED, "this MLIR lacks a pass: build with version 19");
}

static bt_status open_machine(bt_lowering *l, const char *flavour, bt_error *err)
{
    size_t i = 0;
    while (i < BT_COUNT(machines) && strcmp(machines[i].flavour, flavour) != 0)
        i++;
    if (i == BT_COUNT(machines))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "there is no target %s: use ptx, avx512, avx2 or portable", flavour);
    LLVMInitializeAllTargetInfos();
    LLVMInitializeAllTargets();
    LLVMInitializeAllTargetMCs();
    LLVMInitializeAllAsmPrinters();
    l->gpu = machines[i].triple != NULL;
    char *host = LLVMGetDefaultTargetTriple(), *problem = NULL;
    const char *triple = l->gpu ? machines[i].triple : host;
    LLVMTargetRef target;
    if (!LLVMGetTargetFromTriple(triple, &target, &problem))
        l->machine =
            LLVMCreateTargetMachine(target, triple, machines[i].processor, machines[i].features,
                                    LLVMCodeGenLevelAggressive, LLVMRelocPIC, LLVMCodeModelDefault);
    LLVMDisposeMessage(host);
    LLVMDisposeMessage(problem);
    return l->machine
               ? BT_OK
               : BT_FAIL(err, BT_FAILED, "this LLVM was built without the target %s", flavour);
}

bt_status bt_lowering_create(const char *flavour, bt_lowering **out, bt_error *err)
{
    *out = calloc(1, sizeof **out);
    if (!*out)
        return BT_OUT_OF_MEMORY(err);
    if (open_machine(*out, flavour, err) == BT_OK && open_mlir(*out, err) == BT_OK)
        return BT_OK;
    bt_lowering_destroy(*out);
    *out = NULL;
    return err->status;
}

void bt_lowering_destroy(bt_lowering *lowering)
{
    if (!lowering)
        return;
    if (lowering->machine)
        LLVMDisposeTargetMachine(lowering->machine);
    if (!mlirContextIsNull(lowering->context)) {
        mlirPassManagerDestroy(lowering->passes);
        mlirContextDestroy(lowering->context);
    }
    free(lowering);
}

static bt_status emit(const bt_lowering *l, LLVMModuleRef module, const char *output, bt_error *err)
{
    char *triple = LLVMGetTargetMachineTriple(l->machine), *problem = NULL;
    LLVMTargetDataRef layout = LLVMCreateTargetDataLayout(l->machine);
    LLVMPassBuilderOptionsRef options = LLVMCreatePassBuilderOptions();
    LLVMSetTarget(module, triple);
    LLVMSetModuleDataLayout(module, layout);
    LLVMConsumeError(LLVMRunPasses(module, "default<O2>", l->machine, options));
    bt_status status = BT_OK;
    if (LLVMTargetMachineEmitToFile(l->machine, module, output,
                                    l->gpu ? LLVMAssemblyFile : LLVMObjectFile, &problem))
        status = BT_FAIL(err, BT_FAILED, "cannot write %s: %s", output, problem);
    LLVMDisposeMessage(problem);
    LLVMDisposePassBuilderOptions(options);
    LLVMDisposeTargetData(layout);
    LLVMDisposeMessage(triple);
    return status;
}

static bt_status translate(const bt_lowering *l, MlirOperation operation, const char *output,
                           bt_error *err)
{
    if (mlirLogicalResultIsFailure(mlirPassManagerRunOnOp(l->passes, operation)))
        return BT_FAIL(err, BT_BAD_INPUT, "MLIR cannot lower it");
    LLVMContextRef context = LLVMContextCreate();
    LLVMModuleRef module = mlirTranslateModuleToLLVMIR(operation, context);
    bt_status status = module ? emit(l, module, output, err)
                              : BT_FAIL(err, BT_BAD_INPUT, "it does not translate to LLVM");
    LLVMContextDispose(context); /* with its modules */
    return status;
}

bt_status bt_lower(const bt_lowering *lowering, const char *text, size_t length, const char *output,
                   bt_error *err)
{
    char *terminated = strndup(text ? text : "", length); /* as MLIR's parser needs it */
    if (!terminated)
        return BT_OUT_OF_MEMORY(err);
    MlirModule module =
        mlirModuleCreateParse(lowering->context, mlirStringRefCreateFromCString(terminated));
    free(terminated);
    if (mlirModuleIsNull(module))
        return BT_FAIL(err, BT_BAD_INPUT, "it is not valid MLIR 19");
    bt_status status = translate(lowering, mlirModuleGetOperation(module), output, err);
    mlirModuleDestroy(module);
    return status;
}
