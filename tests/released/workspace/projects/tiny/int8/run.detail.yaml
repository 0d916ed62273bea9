# yaml-language-server: $schema=../../../.np/schemas/run.detail.schema.json
# Every setting of run.yaml's steps. Change what you need; any line may be deleted.
# `default` follows the project and run.yaml, and its comment says what it was when this file was last generated.
detail:
  batch_size: 1  # Samples run together when quantizing and evaluating
  gpu_device: default  # Available: auto, cpu, cuda:0 (now cpu, the project's)

  graph_optimize[0]:
    pattern_handlers:  # The rewrites to apply. Comment one out to leave it out.
      - PatternHandlerAdjustAdd
      # - PatternHandlerAdjustConstantMathInputRank
      - PatternHandlerAdjustNonContiguousConstantMathInput
      - PatternHandlerCanonicalizeConvolutionDefault
      - PatternHandlerCombineAddRelu
      - PatternHandlerCombineConvBN
      - PatternHandlerCombineConvBNRelu
      - PatternHandlerCombineConvRelu
      - PatternHandlerCombineConvTransposeBN
      - PatternHandlerCombineConvTransposeBNRelu
      - PatternHandlerCombineConvTransposeRelu
      - PatternHandlerCombineLinearRelu
      - PatternHandlerCombineMulRelu
      - PatternHandlerCombineSDPA
      - PatternHandlerCommuteBNBeforeJoinOp
      - PatternHandlerCommuteBNBeforeLinearOp
      - PatternHandlerComposeErfFormulaIntoGelu
      - PatternHandlerComposeTanhFormulaIntoGelu
      # - PatternHandlerDecomposeMaxDimKeepdimFalse
      # - PatternHandlerDecomposePReluToReluMath
      - PatternHandlerDecomposeScaledDotProductAttention
      - PatternHandlerFoldArangeToConstant
      - PatternHandlerFoldConstantBoolMask
      - PatternHandlerFoldConstantPermute
      - PatternHandlerFoldInplaceFillOnConstant
      - PatternHandlerFoldTensorCreationOps
      - PatternHandlerFuseAffineInputToLinear
      - PatternHandlerFuseBNToConv
      - PatternHandlerFuseConsecutiveBatchNorm
      - PatternHandlerFuseConsecutiveCast
      - PatternHandlerFuseConsecutiveConcat
      - PatternHandlerFuseConsecutiveIdempotent
      - PatternHandlerFuseConsecutiveLogSoftmax
      - PatternHandlerFuseConsecutiveReshapeTranspose
      - PatternHandlerFuseConsecutiveSlice
      - PatternHandlerFuseConsecutiveUnsqueeze
      - PatternHandlerFuseConstantPath
      - PatternHandlerFuseInputScaleToConv
      - PatternHandlerFuseMathToConv
      - PatternHandlerFuseMathToLinear
      - PatternHandlerFuseMultiBranchReshapeTranspose
      - PatternHandlerFusePadToConv
      - PatternHandlerFusePadToPool
      - PatternHandlerFuseQKV
      - PatternHandlerFuseReluPostfixToClamp
      - PatternHandlerFuseReluPrefixToClamp
      - PatternHandlerFuseSplitConvConcat
      - PatternHandlerFuseUnsqueezeToReduce
      - PatternHandlerNormalizeSpatialMeanKeepdimFalse
      - PatternHandlerRemoveBatchNormTracking
      - PatternHandlerRemoveCommonSubexpression
      - PatternHandlerRemoveDeadend
      - PatternHandlerRemoveDisabledAutocastWrapper
      - PatternHandlerRemoveDropout
      - PatternHandlerRemoveGraphAssertsPass
      - PatternHandlerRemoveMonotoneBeforeRanking
      - PatternHandlerRemoveNoOpCast
      - PatternHandlerRemoveNoOpConcat
      - PatternHandlerRemoveNoOpExpand
      - PatternHandlerRemoveNoOpFlatten
      - PatternHandlerRemoveNoOpMath
      - PatternHandlerRemoveNoOpPad
      - PatternHandlerRemoveNoOpReshape
      - PatternHandlerRemoveNoOpSlice
      - PatternHandlerRemoveNoOpSplit
      - PatternHandlerRemoveNoOpSqueeze
      - PatternHandlerRemoveNoOpTranspose
      - PatternHandlerRemovePositive
      - PatternHandlerReplaceAddmmWithLinear
      # - PatternHandlerReplaceBatchNormWithConv
      # - PatternHandlerReplaceBitwiseRightShiftWithDiv
      - PatternHandlerReplaceEinsumWithMatmul
      - PatternHandlerReplaceGatherWithConv
      - PatternHandlerReplaceGatherWithSliceReshape
      - PatternHandlerReplaceInplaceAdd
      - PatternHandlerReplaceInplaceHardswish
      - PatternHandlerReplaceInplaceIndexPut
      - PatternHandlerReplaceInplaceLeakyRelu
      - PatternHandlerReplaceInplaceMul
      - PatternHandlerReplaceInplaceRelu
      - PatternHandlerReplaceInplaceSilu
      - PatternHandlerReplaceMatmul2dWithLinear
      - PatternHandlerReplaceMatmul3dWithLinear
      # - PatternHandlerReplaceMatmulWithBmm
      - PatternHandlerReplaceMatmulWithLinear
      - PatternHandlerReplaceTypeAsWithCast

  graph_quantize[0]:
    weight:
      granularity: default  # Available: TENSOR, CHANNEL, GROUP (now CHANNEL)
      group_size: default  # Available: 32, 64, 128 (now 32, with GROUP)
      calibration_method: default  # Available: MINMAX, HISTOGRAM, MOVING_AVERAGE_MINMAX, PERCENTILE (now MINMAX)
      percentile: default  # The share of weights that PERCENTILE keeps unclipped (now 99.99, with PERCENTILE)
    activation:
      granularity: default  # Available: TENSOR, TOKEN (now TENSOR)
      calibration_method: default  # Available: MINMAX, HISTOGRAM, MOVING_AVERAGE_MINMAX, PERCENTILE (now MINMAX for linear layers, HISTOGRAM for convolutions)
      percentile: default  # The share of activations that PERCENTILE keeps unclipped (now 99.99, with PERCENTILE)
    instruction_set: AVX2  # Available: AVX2, VNNI, ARM (now VNNI, this machine's)
    portable: false  # Available: true, false
    techniques:
      smoothing: true  # Available: true, false
      outlier_channels: true  # Available: true, false
      bias_correction: true  # Available: true, false
      error_feedback: true  # Available: true, false
      patch_convolutions: true  # Available: true, false
      fused_attention: true  # Available: true, false
      read_tokens_only: true  # Available: true, false
      separate_norms: true  # Available: true, false
      padded_channels: true  # Available: true, false
      integer_embeddings: true  # Available: true, false
    parameters:
      calibration:
        num_samples: -1  # Calibration samples to use; -1 is all, or at most 64 windows for a language model
    # mixed_precision:  # `np modules ls` shows ids, names and operators; null leaves a module in float
    #   by_operator: {LINEAR: {weight: {dtype: INT4}}}
    #   by_name: {"classifier": null}
    #   by_module: {"42": {weight: {dtype: INT8}}}

  profile[0]:
    num_executions: 30  # Timed runs, after a warm-up
    timeout: 60  # Seconds after which the runs so far are reported

  profile[1]:
    num_executions: 30  # Timed runs, after a warm-up
    timeout: 60  # Seconds after which the runs so far are reported

  evaluate[0]:
    metrics: default  # As in run.yaml (now SNR, TOP1_ACCURACY)
    # To compare other checkpoints, replace `default` with a list:
    #   - SNR:
    #       source_model: INPUT_MODEL
    #       target_model: OUTPUT_MODEL
