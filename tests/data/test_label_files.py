import pytest

from np_cli.data.label_files import read_transcripts


@pytest.mark.parametrize(
    "files",
    [
        {"clips/a-1.txt": "good film", "clips/b.2.txt": "bad"},
        {"clips/a.trans.txt": "a-1 good film\n\nb.2 bad\n"},
        {"metadata.csv": "File_Name;Transcription\nclips/a-1.wav;good film\nclips/b.2.flac;bad\n"},
        {
            "clips/metadata.jsonl": '{"file_name": "a-1.wav", "text": "good film"}\n'
            '{"file_name": "b.2.flac", "text": "bad"}'
        },
    ],
    ids=["beside each", "LibriSpeech", "metadata.csv", "metadata.jsonl"],
)
def test_each_layout_gives_the_same_transcripts(tmp_path, files):
    (tmp_path / "clips").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    sounds = [tmp_path / "clips" / name for name in ("a-1.wav", "b.2.flac", "unlabelled.wav")]
    assert read_transcripts(tmp_path, sounds) == {sounds[0]: "good film", sounds[1]: "bad"}
