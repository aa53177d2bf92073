"""Classify the 77 intents of Banking77 with an embedding average that is trained with KF."""

import keras
from keras import layers

import kf_keras as kf


def main(epochs: int = 15) -> None:
    """Train for `epochs`, and print the test accuracy."""
    train_texts, train_labels, class_names = kf.data.load_texts("banking77", "train")
    test_texts, test_labels, _ = kf.data.load_texts("banking77", "test")
    vectorize = layers.TextVectorization(output_sequence_length=32)
    vectorize.adapt(train_texts)

    model = keras.Sequential(
        [
            keras.Input((32,), dtype="int32"),
            layers.Embedding(vectorize.vocabulary_size(), 128, mask_zero=True),
            layers.GlobalAveragePooling1D(),
            layers.Dense(len(class_names), "softmax"),
        ]
    )
    model = kf.regularize(model)  # KF acts on the average of the embeddings.
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["acc"])
    model.fit(vectorize(train_texts), train_labels, epochs=epochs, verbose=2)

    scores = model.evaluate(vectorize(test_texts), test_labels, verbose=0, return_dict=True)
    print(f"Test accuracy: {scores['acc']:.3f}")


if __name__ == "__main__":
    main()
