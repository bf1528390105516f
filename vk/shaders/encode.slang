// Writes the input of a matrix product. A workgroup takes CHUNK columns of a row.

[numthreads(THREADS, 1, 1)]
void main(uint3 workgroup: SV_GroupID) {
    uint row = workgroup.y + args.first;
    prepare(row);
    encode<CHUNK / 4>(row, workgroup.x * CHUNK / 4);
}
