"""The token ids that every vocabulary reserves. They are fairseq's."""

BOS, PAD, EOS, UNK = range(4)
FIRST_WORD = 4
