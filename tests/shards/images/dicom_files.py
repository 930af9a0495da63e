"""Writes DICOM files."""

import io

import numpy as np
from pydicom import Dataset, uid

PATIENT = "Surname^Private"


def dicom_bytes(array, photometric="MONOCHROME2", bits=12, preamble=bytes(128), **tags):
    dataset = Dataset()
    dataset.set_pixel_data(array, photometric, bits)
    dataset.update({"SOPClassUID": uid.SecondaryCaptureImageStorage, "PatientName": PATIENT} | tags)
    dataset.preamble = preamble
    buffer = io.BytesIO()
    dataset.save_as(buffer, enforce_file_format=True)
    return buffer.getvalue()


def item(**tags):
    """A sequence of one."""
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def lookup_table(entries, first, bits):
    (table,) = item()
    table.add_new("LUTDescriptor", "US", [len(entries), first, bits])
    table.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [table]


def compressed(data, syntax, folder):
    import gdcm

    (path := folder / "compressed.dcm").write_bytes(data)
    reader, change, writer = gdcm.ImageReader(), gdcm.ImageChangeTransferSyntax(), gdcm.ImageWriter()
    reader.SetFileName(str(path))
    assert reader.Read()
    change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str.__str__(syntax))))
    change.SetInput(reader.GetImage())
    assert change.Change()
    writer.SetFileName(str(path))
    writer.SetFile(reader.GetFile())
    writer.SetImage(change.GetOutput())
    assert writer.Write()
    return path.read_bytes()
