# Fine-tunes BERT on a table of text and labels: fromzero run bert-classifier data.train=reviews.csv
# For a table with no header, number its columns: data.field=0 data.label=1
out: runs/bert-classifier
data:
  label: label
model:
  init_from: google-bert/bert-base-uncased
train:
  epochs: 1
  batch_tokens: 768
