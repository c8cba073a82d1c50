# Whether a sentence from a film review is positive. The sentences were rated for Hutto and Gilbert, "VADER",
# ICWSM 2014, and come with their package.
#   pip download --no-deps --no-binary vaderSentiment vaderSentiment==3.3.2 && mkdir -p data
#   tar -xOf vaderSentiment-3.3.2.tar.gz --wildcards '*/hutto_ICWSM_2014.tar.gz' | tar -xzC data
#   horovodrun -np 2 python -m hvdtrain examples/reviews/config.yaml
run_dir: ../../runs/reviews
model: model.py:build
loss: binary_crossentropy
metrics: [accuracy]
data:
  train: ../../data/hutto_ICWSM_2014/movieReviewSnippets_GroundTruth.txt
  csv: {columns: [id, rating, sentence]}
  x: sentence
  y: rating
  transform: model.py:is_positive
  text: sentence
  tokens: {vocabulary: 10000}
  group_by_length: true
  valid_fraction: 0.1
batch_size: 64
epochs: 4
schedule: {name: cosine, value: 3e-3}
