# Extends a trained llama or qwen3 model's context, with Llama 3's rope scaling. Give it long documents:
# fromzero run long-context model.init_from=runs/mine data.train=books/
# Make the factor at least the new context over the old.
out: runs/long-context
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  context: 65536
  rope_factor: 8
train:
  tokens: 1e8
  batch_tokens: 524288
  within_documents: true
