"""Tag each English word with its part of speech, using a convolutional network with KF."""

import keras
import numpy as np
from keras import layers

import kf_keras as kf

SEQUENCE_LENGTH = 40


def pad_sequences(sequences: list[list[int]]) -> np.ndarray:
    """Truncate each sequence to `SEQUENCE_LENGTH`, or pad it with 0."""
    return keras.utils.pad_sequences(sequences, SEQUENCE_LENGTH, padding="post", truncating="post")


def main(epochs: int = 5) -> None:
    """Train for `epochs` on the treebank's "dev" split, and print the test accuracy."""
    train_set = kf.data.load_tagged_sentences("ud_english_ewt", "dev")
    test_set = kf.data.load_tagged_sentences("ud_english_ewt", "test")
    # Index 0 is padding, and index 1 is any word that is not among the most frequent ones.
    lookup = layers.StringLookup(max_tokens=2500, mask_token="")
    lookup.adapt([word for sentence in train_set.sentences for word in sentence])
    indices = {word: index for index, word in enumerate(lookup.get_vocabulary())}

    def encode_dataset(dataset: kf.data.TaggedSentences) -> tuple[np.ndarray, ...]:
        """Return the word indices, the tags, and sample weights that are 0 at padding."""
        words = [[indices.get(word, 1) for word in sentence] for sentence in dataset.sentences]
        x = pad_sequences(words)
        return x, pad_sequences(dataset.tags), (x > 0).astype("float32")

    model = keras.Sequential(
        [
            keras.Input((SEQUENCE_LENGTH,), dtype="int32"),
            layers.Embedding(len(indices), 64),
            layers.Conv1D(96, 3, padding="same", activation="relu"),
            layers.Dense(len(train_set.tag_names), "softmax"),
        ]
    )
    model = kf.regularize(model)  # KF samples words from each batch, and skips those of weight 0.
    optimizer = keras.optimizers.Adam(0.005)
    model.compile(optimizer, "sparse_categorical_crossentropy", weighted_metrics=["acc"])
    x, y, weights = encode_dataset(train_set)
    model.fit(x, y, sample_weight=weights, epochs=epochs, verbose=2)

    x, y, weights = encode_dataset(test_set)
    scores = model.evaluate(x, y, sample_weight=weights, verbose=0, return_dict=True)
    print(f"Test accuracy: {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
