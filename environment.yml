# conda-forge's TensorFlow, Keras and TFDS do not solve together, so pip installs them.
name: kf_keras
channels:
  - conda-forge
dependencies:
  - python=3.14
  - pip
  - pip:
      - --editable .[test]
